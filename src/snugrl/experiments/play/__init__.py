"""`snugrl play`: watching a trained agent, or playing a game against it."""

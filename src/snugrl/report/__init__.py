"""Private: what people see in a terminal or a log."""

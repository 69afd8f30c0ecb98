"""Only its presence is read."""

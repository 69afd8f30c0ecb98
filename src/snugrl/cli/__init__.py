"""Private: the command line, a thin layer over the commands."""

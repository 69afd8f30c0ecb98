"""What the user sees of a run: the live display, results as text, the HTML report, and figures and tables."""

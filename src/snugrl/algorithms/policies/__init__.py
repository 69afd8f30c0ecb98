"""Several policies in one run: which agents each has, its settings, and the algorithm that holds them all."""

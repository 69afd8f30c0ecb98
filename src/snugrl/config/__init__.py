"""Private: typed settings, and how they are read from presets, files and arguments. Imports no JAX."""

"""Private: the run folder, its metrics and checkpoints, and loading a policy. Only the last needs JAX."""

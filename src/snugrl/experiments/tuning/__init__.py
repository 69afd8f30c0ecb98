"""Private: hyperparameter search on Optuna, packed like a sweep. Imports no JAX."""

"""Private: the work of the trainer process. `job` and `main` import no JAX until the work begins."""

"""Private: the Step record, specs, checks, and one adapter per env library. Only `gymnax_env` imports JAX."""

"""Private: the Step record, specs, checks, and one adapter per env library. Only those for JAX envs import it."""

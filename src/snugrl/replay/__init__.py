"""Private: rings of rows, on the host or on the device. Only `device_store` imports JAX."""

"""Private: `snugrl doctor`. Imports no JAX: each library is asked in a process of its own."""

"""PQN: parallelised Q-network (Gallici et al. 2024)."""

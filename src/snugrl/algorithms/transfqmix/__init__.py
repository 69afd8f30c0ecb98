"""TransfQMIX: QMIX with transformers over entities (Gallici et al. 2023)."""

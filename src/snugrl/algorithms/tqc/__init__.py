"""TQC: truncated quantile critics (Kuznetsov et al. 2020)."""

"""Gives the peer scripts one command line, one progress log and the same PyTorch settings."""

import argparse
import json
import time
from pathlib import Path


def arguments(*algos: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("algo", choices=algos)
    parser.add_argument("steps", type=int)
    parser.add_argument("metrics", type=Path, help="file that gets rows of step and time, from the first update on")
    return parser.parse_args()


def log(metrics: Path, step: int) -> None:
    """Appends a row like snugrl's, so that one reader times every contender."""
    with metrics.open("a") as file:
        print(json.dumps({"step": step, "time": time.perf_counter()}), file=file)


def tune_torch(*, small: bool = True) -> None:
    import torch

    # On small networks, a second thread and argument checks cost more than the arithmetic.
    if small:
        torch.set_num_threads(1)
    torch.distributions.Distribution.set_default_validate_args(False)

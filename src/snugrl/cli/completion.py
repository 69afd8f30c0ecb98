"""What the shell offers for an argument. Typer keeps those that start with what has been typed."""

from __future__ import annotations

import typer


def algorithms() -> list[str]:
    from snugrl.algorithms.registry import ALGORITHMS

    return list(ALGORITHMS)


def experiment(ctx: typer.Context, incomplete: str) -> list[str]:
    """For `ALGO ENV [KEY=VALUE ...]`. In the place of ENV it offers nothing, so that the shell offers files."""
    given = ctx.params.get("arguments") or ()
    if ctx.params.get("config") or len(given) > 1:
        return keys(ctx, incomplete)
    return [] if given else algorithms()


def keys(ctx: typer.Context, incomplete: str) -> list[str]:
    """The `KEY=` of the algorithm that the line names, or else of every algorithm."""
    from snugrl.algorithms.resolve import ALL_KEYS, keys_of

    given = ctx.params.get("arguments") or [""]
    if given[-1] == "=":  # Bash splits a word there, so this is a value.
        return []
    algo = given[0].lower()
    known = keys_of(algo, {}) if algo in algorithms() else ALL_KEYS
    offers = [f"{key}=" for key in sorted(known) if key.startswith(incomplete)]
    # A shell would put a space after a lone offer.
    return [*offers, f"{offers[0]}VALUE"] if len(offers) == 1 else offers

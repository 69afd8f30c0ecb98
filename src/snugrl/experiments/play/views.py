"""What one seat of a game may know, as text. A game's own `render` is never used, since it shows every hand."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from snugrl.envs.adapters.openspiel import OpenSpielGame
from snugrl.envs.adapters.rlcard import RlcardGame
from snugrl.envs.host_game import HostGame

_SHORT = 8
"""An array of at most so many numbers is shown as it is."""


def position_text(game: HostGame) -> str:
    """The library's own words for what `game.seat` knows. Empty if it has none."""
    if isinstance(game, OpenSpielGame):
        kind, state = game._env.get_type(), game._state
        # Where nothing is hidden, an information state is a list of moves, and the observation is the board.
        has_board = kind.provides_observation_string and kind.information.name == "PERFECT_INFORMATION"
        if kind.provides_information_state_string and not has_board:
            return str(state.information_state_string(game.seat)).rstrip()
        return str(state.observation_string(game.seat)).rstrip() if kind.provides_observation_string else ""
    if isinstance(game, RlcardGame) and hasattr(game._env, "get_state"):
        raw = game._env.get_state(game.seat).get("raw_obs")
        if isinstance(raw, Mapping):
            return "\n".join(f"{key}: {_card_text(value)}" for key, value in raw.items() if "actions" not in key)
    return ""


def move_name(game: HostGame, move: int) -> str:
    """The library's name for a legal move of `game.seat`. Empty if it has none."""
    if isinstance(game, OpenSpielGame):
        return str(game._state.action_to_string(game.seat, move))
    if isinstance(game, RlcardGame) and hasattr(game._env, "_decode_action"):
        return _card_text(game._env._decode_action(move))
    return ""


def observation_text(obs: Mapping[str, Any]) -> str:
    """The arrays that a policy would see in this seat."""
    return "\n".join(f"{name}:{_array_text(np.asarray(array))}" for name, array in obs.items())


def _array_text(array: Any) -> str:
    if array.size <= _SHORT or not np.isin(array, (0, 1)).all():
        return f"\n{array}" if array.ndim > 1 else f" {array}"
    if array.ndim == 3 and array.sum(-1).max() <= 1:  # A board, with a plane for each kind of piece.
        cells = np.where(array.any(-1), array.argmax(-1).astype(str), ".")
        return " the plane that is set in each cell\n" + "\n".join(map(" ".join, cells))
    places = (",".join(map(str, index)) for index in np.argwhere(array))
    return f" 1 at {' '.join(places)}" if array.any() else " all 0"


def _card_text(value: Any) -> str:
    """RLCard's states hold cards, enums and NumPy numbers, in lists and dicts."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}: {_card_text(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_card_text, value))}]"
    return str(value.get_str() if hasattr(value, "get_str") else getattr(value, "name", value))

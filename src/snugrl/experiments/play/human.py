"""A person at the terminal, as a player in a game."""

from __future__ import annotations

import shutil
import textwrap

import numpy as np

from snugrl.envs.host_game import HostGame
from snugrl.envs.spaces import Leaf, describe
from snugrl.envs.step import Arrays, Episode
from snugrl.envs.team import Team
from snugrl.errors import InputError
from snugrl.experiments.play.views import move_name, observation_text, position_text
from snugrl.runs.report.text import format_score
from snugrl.training.selfplay.players import EnvIndices, GameBatch


class HumanPlayer:
    """The player in the game's own `seat`, who is asked for each move. Leaving raises EOFError."""

    def __init__(self, game: HostGame, players: Team) -> None:
        self._game, self._players = game, players
        for space in (member.action_space for member in players.members):
            if not (isinstance(space, Leaf) and space.kind == "Discrete"):
                raise InputError(
                    f"A move in {describe(space)} cannot be chosen from a list, so play takes only Discrete actions. "
                    "To watch the game, use snugrl eval with --video.",
                    code="not_playable",
                )

    def greet(self, number: int) -> None:
        print(f"\nGame {number}. You are player {self._players.agents[self._game.seat]}.")

    def act(self, games: GameBatch, envs: EnvIndices) -> Arrays:
        game, players, step = self._game, self._players, games.current
        own = {name: step.obs[shared][0] for name, shared in players.names(game.seat).items()}
        print(f"\n{position_text(game) or observation_text(own)}")
        layout = players.members[game.seat].actions
        legal = np.ones(layout.mask_size) if step.legal is None else step.legal[0, players.mask_indices[game.seat]]
        moves = layout.for_envs({"discrete": np.flatnonzero(legal)[:, None]})
        chosen = layout.from_env(_ask({move: move_name(game, move) for move in moves}))
        return {"discrete": chosen["discrete"][None]}

    def show_result(self, episode: Episode | None) -> None:
        """`episode` is None if the game had not ended at the step limit."""
        if text := position_text(self._game):
            print(f"\n{text}")
        if episode is None:
            print("The game is cut short at the step limit.")
        else:
            outcome = "You win" if episode.won else "A draw" if episode.drawn else "You lose"
            print(f"{outcome}. Your payoff is {format_score(episode.total_reward)}.")


def _ask(names: dict[int, str]) -> int:
    """One of the legal moves, by its number or its name. A name may be empty."""
    # A name that is itself a number would be taken for another move's, so numbers come first.
    answers = {name.lower(): move for move, name in names.items() if name} | {str(move): move for move in names}
    listed = "  ".join(f"{move}={name}" if name else str(move) for move, name in names.items())
    print(textwrap.fill(f"Legal moves: {listed}", shutil.get_terminal_size().columns, break_on_hyphens=False))
    while True:
        try:
            answer = input("Your move, or quit: ").strip().lower()
        except UnicodeDecodeError:
            answer = ""
        except EOFError:
            print()
            raise
        if answer in answers:
            return answers[answer]
        if answer in ("q", "quit"):
            raise EOFError
        print(f"That is not a legal move. Type one from the list, such as {next(iter(names))}.")

"""Turn-based games in JAX. Self-play compiles them in, and all else plays them on the host, a move at a time."""

from __future__ import annotations

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, NamedTuple

from snugrl.envs.host_game import GAME_OVER, HostGame, Turn
from snugrl.envs.lazy import jax, np
from snugrl.envs.spec import Spec
from snugrl.envs.team import Team


class GameView(NamedTuple):
    """What a game shows after a move."""

    mover: Any
    """The seat that moves next, or -1 if the game is over."""
    obs: Any
    """The mover's."""
    legal: Any
    rewards: Any
    """Of that move, by seat."""
    truncated: Any


class JaxGame(ABC):
    """A game as two pure functions. All seats have the spaces of `member`: one array, and one Discrete choice."""

    member: Spec
    num_players: int

    @abstractmethod
    def new_game(self, key: Any) -> tuple[Any, GameView]:
        """The first state, and its view."""

    @abstractmethod
    def move(self, state: Any, action: Any, key: Any) -> tuple[Any, GameView]: ...

    @cached_property
    def jitted(self) -> tuple[Any, Any]:
        """Both functions for the host, with the random key as a part of the state."""

        def new_game(seed: Any) -> Any:
            key, own = jax.random.split(jax.random.key(seed))
            state, view = self.new_game(own)
            return (state, jax.random.key_data(key)), view

        def move(keyed: Any, action: Any) -> Any:
            key, own = jax.random.split(jax.random.wrap_key_data(keyed[1]))
            state, view = self.move(keyed[0], action, own)
            return (state, jax.random.key_data(key)), view

        return jax.jit(new_game), jax.jit(move)


class HostedJaxGame(HostGame):
    """One copy of a JaxGame on the host."""

    def __init__(self, game: JaxGame) -> None:
        super().__init__(game, game.num_players)
        self.jax_game = game

    def spec(self, info: Any) -> Spec:
        seats = tuple(range(self._num_players))
        return Spec.of_game(Team(seats, (self.jax_game.member,) * len(seats)), None)

    def _new_game(self, seed: int) -> Turn:
        return self._read(*self.jax_game.jitted[0](seed))

    def _move(self, action: Any) -> Turn:
        return self._read(*self.jax_game.jitted[1](self._state, action))

    def _read(self, state: Any, view: GameView) -> Turn:
        self._state, (mover, obs, legal, rewards, truncated) = state, map(np.asarray, view)
        self.payoffs = (rewards + self.payoffs).tolist()
        self._truncated_turn = GAME_OVER if truncated else None
        return GAME_OVER if mover < 0 else Turn(int(mover), obs, legal)

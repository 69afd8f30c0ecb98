"""A scripted game with Pgx's API."""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class State(NamedTuple):
    current_player: int
    observation: jax.Array
    rewards: jax.Array
    terminated: bool
    truncated: bool
    legal_action_mask: jax.Array
    first: int
    move: int


class Scripted:
    """`movers` lists the seat that makes each move, and move n pays seat s `(n + 1) * 10 ** s`.

    A seat sees its number, the move's, and the last action. As in Pgx, players are numbered at random.
    """

    num_players = 3

    def __init__(self, movers=(0, 0, 1, 2, 1, 0), truncates=False):
        self._movers, self._truncates = movers, truncates

    def init(self, key):
        return self._state(jax.random.randint(key, (), 0, 3), jnp.int32(0), 0)

    def step(self, state, action, key):
        return self._state(state.first, state.move + 1, action)

    def observe(self, state):
        return state.observation

    def _state(self, first, move, action):
        seat, over = jnp.array([*self._movers, 0])[move], move == len(self._movers)
        rewards = jnp.roll(move * jnp.array([1.0, 10, 100]), first)
        flags = over & (not self._truncates), over & self._truncates
        obs = jnp.array([seat, move, action], jnp.float32)
        return State((first + seat) % 3, obs, rewards, *flags, jnp.arange(10) != 9, first, move)

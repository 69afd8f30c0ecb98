"""Self-play inside the fused loop: a JAX game as an env for one seat, whose opponents move within its step."""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from snugrl.algorithms.common import counters as count
from snugrl.algorithms.common.counters import Counters
from snugrl.algorithms.policies.pool import PLAYS_CURRENT, PLAYS_RANDOM, PoolState, SnapshotPool
from snugrl.config.references import BUILT_IN_OPPONENTS, CURRENT, POOL, RANDOM
from snugrl.config.settings import Settings
from snugrl.envs.jax_env import EnvOutput
from snugrl.envs.jax_game import GameView, JaxGame
from snugrl.envs.spec import Spec
from snugrl.envs.step import Arrays, Step

_TICKS_PER_DRAW = 32
"""Games that begin within so many ticks meet the same past policy, so few play at once, each in one call."""


def why_not_compiled(settings: Settings) -> str | None:
    """What keeps a JAX game's self-play in the host loop, if anything."""
    assert settings.selfplay is not None
    others = [name for name, share in settings.selfplay.opponents.items() if share and name not in BUILT_IN_OPPONENTS]
    reasons = {
        f"the opponent {others[0] if others else ''}": others,
        "selfplay.sampling=hardest": settings.selfplay.sampling == "hardest",
        "a policy for each seat": settings.has_own_policies,
        "having workers": settings.needs_workers,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


class Table(NamedTuple):
    """The game of each env. Its field names are checkpoint keys."""

    game: Any
    view: GameView
    payoffs: Any
    """Every seat's rewards so far."""
    seat: Any
    """The learner's."""
    opponent: Any
    """What takes the other seats: a slot of the pool, `PLAYS_CURRENT` or `PLAYS_RANDOM`."""
    moved: Any
    """The seats that have moved in this game."""
    carry: Any
    """The opponent's hidden state for each seat."""
    shown: Step
    """The learner's last row."""


class SelfPlayEnv:
    """A JaxEnvBatch whose every step is a move of the learner's seat. Its `pool` is the opponent pool.

    Args:
        act: `(weights, carry, step, counters, table)` gives the next carry and an action.
        weights: Their shapes, as `act` takes them.
        carry: Its shapes.
    """

    def __init__(
        self, game: JaxGame, spec: Spec, settings: Settings, act: Callable[..., Any], weights: Any, carry: Any
    ) -> None:
        assert settings.selfplay is not None and spec.players is not None
        self.spec, self._game, self._players, self._act = spec, game, spec.players, act
        self._pool, self._weight_shapes, self._carry = SnapshotPool(settings.selfplay), weights, carry
        self._shares = [settings.selfplay.opponents.get(name, 0.0) for name in (RANDOM, CURRENT, POOL)]
        self._learner: tuple[Any, ...] = ()

    def against(self, weights: Any, counters: Counters, table: Any) -> SelfPlayEnv:
        """The env for one tick, in which the learner has these weights and hyperparameters."""
        bound = copy(self)
        bound._learner = weights, counters, table
        return bound

    def snapshot(self, pool: PoolState, weights: Any, counters: Counters) -> PoolState:
        """Adds the learner to the pool if that is due."""
        return self._pool.snapshot(pool, {CURRENT: weights}, count.read_clock(counters).steps)

    def empty_pool(self, keys: Any) -> PoolState:
        return self._pool.init({CURRENT: jax.tree.map(jnp.zeros_like, self._weight_shapes)})

    def reset(self, keys: Any) -> EnvOutput:
        """No opponent can move before there are weights. So each env is at an end, and its first tick starts a game."""
        envs, seats = len(keys), self._game.num_players
        game, view = self._new_games(keys)
        no, yes = jnp.zeros(envs, bool), jnp.ones(envs, bool)
        step = self._step_of(view)._replace(first=yes, last=yes)
        carry = jax.tree.map(lambda x: jnp.zeros((envs, seats, *x.shape[1:]), x.dtype), self._carry)
        seat, opponent = (jnp.arange(envs) - 1) % seats, jnp.full(envs, PLAYS_CURRENT, jnp.int32)
        table = Table(game, view, view.rewards, seat, opponent, jnp.zeros((envs, seats), bool), carry, step)
        return EnvOutput(table, step, yes, no)

    def tick(self, state: Table, last: Any, action: Arrays, keys: Any, pool: PoolState) -> tuple[EnvOutput, PoolState]:
        def due(table: Table) -> Any:
            """A game that ends before the learner's first turn is followed by another at once."""
            return jnp.where(table.view.mover < 0, last, table.view.mover != table.seat)

        def play(carried: tuple[Table, Any]) -> tuple[Table, Any]:
            table, key = carried
            key, act_key, move_key = jax.random.split(key, 3)
            table, action = self._opponents_act(table, due(table) & (table.view.mover >= 0), pool, act_key)
            return self._advance(table, due(table), table.view.mover < 0, action, pool, move_key), key

        first_key, key = jax.random.split(keys[0])
        table = self._advance(state, jnp.ones_like(last), last, action["discrete"][:, 0], pool, first_key)
        table, _ = jax.lax.while_loop(lambda carried: due(carried[0]).any(), play, (table, key))

        envs, over = jnp.arange(len(last)), table.view.mover < 0
        payoff, terminal = table.payoffs[envs, table.seat], over & ~table.view.truncated
        # A final row keeps the learner's last view, since another seat's is not for it to see.
        step = _where(over, state.shown, self._step_of(table.view))
        reward = jnp.where(last, 0.0, payoff - state.payoffs[envs, state.seat])
        step = step._replace(reward=reward, first=last, last=over, terminal=terminal)
        step = step._replace(legal=step.legal | terminal[:, None])
        won = (payoff == table.payoffs.max(1)) & (payoff > table.payoffs.min(1))
        return EnvOutput(table._replace(shown=step), step, jnp.ones_like(last), won, payoff=payoff), pool

    def _new_games(self, keys: Any) -> Any:
        # Weak types would make the state's type differ between a new game and a move.
        return jax.tree.map(lambda x: jnp.asarray(x, x.dtype), jax.vmap(self._game.new_game)(keys))

    def _advance(self, table: Table, due: Any, anew: Any, action: Any, pool: PoolState, key: Any) -> Table:
        """Each env that is `due` starts a game if it is `anew`, and otherwise plays its mover's action."""
        draw_key, *keys = jax.random.split(key, 3)
        new_keys, move_keys = (jax.random.split(each, len(due)) for each in keys)
        game, view = jax.vmap(self._game.move)(table.game, action, move_keys)
        moved = table.moved | (jnp.arange(self._game.num_players)[None] == table.view.mover[:, None])
        played = table._replace(game=game, view=view, payoffs=table.payoffs + view.rewards, moved=moved)

        def started() -> Table:
            game, view = self._new_games(new_keys)
            seat, opponent = (table.seat + 1) % self._game.num_players, self._draw(pool, draw_key, len(due))
            return Table(game, view, view.rewards, seat, opponent, jnp.zeros_like(moved), table.carry, table.shown)

        played = _where(due, played, table)
        return jax.lax.cond((due & anew).any(), lambda: _where(due & anew, started(), played), lambda: played)  # type: ignore[no-any-return]

    def _draw(self, pool: PoolState, key: Any, envs: int) -> Any:
        kinds: list[Any] = [PLAYS_RANDOM, PLAYS_CURRENT, PLAYS_CURRENT]
        if self._pool.slots:
            counters = self._learner[1]
            seed = jax.random.wrap_key_data(counters[count.SAMPLE])
            slot_key = jax.random.fold_in(seed, counters[count.TICKS, 0] // _TICKS_PER_DRAW)
            kinds[-1] = jax.random.categorical(slot_key, jnp.log(self._pool.filled(pool)))
        return jnp.array(kinds, jnp.int32)[jax.random.categorical(key, jnp.log(jnp.array(self._shares)), shape=(envs,))]

    def _opponents_act(self, table: Table, due: Any, pool: PoolState, key: Any) -> tuple[Table, Any]:
        """Each network acts on the whole batch, and is heard where it is the opponent."""
        weights, counters, hyperparameters = self._learner
        random_key, act_key = jax.random.split(key)
        counters = counters.at[count.ACT].set(jax.random.key_data(act_key))
        envs, mover = jnp.arange(len(due)), jnp.maximum(table.view.mover, 0)
        step = self._step_of(table.view)._replace(first=~table.moved[envs, mover])
        carry = jax.tree.map(lambda x: x[envs, mover], table.carry)

        def act(weights: Any, where: Any, chosen: Any) -> Any:
            after, action, _ = self._act(weights, carry, step, counters, hyperparameters)
            return _where(where, (after, action["discrete"][:, 0]), chosen)

        def act_as_past(carried: Any) -> Any:
            waiting, chosen = carried
            slot = table.opponent[jnp.argmax(waiting)]
            where, past = waiting & (table.opponent == slot), jax.tree.map(lambda x: x[slot], pool.weights[CURRENT])
            return waiting & ~where, act(past, where, chosen)

        chosen = carry, jax.random.categorical(random_key, jnp.where(step.legal, 0.0, -jnp.inf))
        if self._shares[1]:
            chosen = act(weights, due & (table.opponent == PLAYS_CURRENT), chosen)
        if self._pool.slots:
            waiting = due & (table.opponent >= 0)
            chosen = jax.lax.while_loop(lambda carried: carried[0].any(), act_as_past, (waiting, chosen))[1]
        carries = jax.tree.map(lambda kept, own: kept.at[envs, mover].set(own), table.carry, chosen[0])
        return table._replace(carry=carries), chosen[1]

    def _step_of(self, view: GameView) -> Step:
        """The mover's row. If seats are told apart, it is zero outside the mover's own inputs."""
        names, no = [self._players.names(seat)["obs"] for seat in range(self._game.num_players)], view.mover < -1
        own = {name: jnp.array([name == each for each in names])[view.mover] for name in self.spec.obs}
        obs = {name: _where(is_own, view.obs, jnp.zeros_like(view.obs)) for name, is_own in own.items()}
        return Step(obs, jnp.zeros(len(no)), no, no, no, view.legal)


def _where(chosen: Any, first: Any, second: Any) -> Any:
    """Row by row, in the dtypes of `second`."""
    return jax.tree.map(lambda a, b: jax.vmap(jnp.where)(chosen, a, b).astype(b.dtype), first, second)

"""A trained policy that takes an env's raw observations and gives its raw actions."""

from __future__ import annotations

import copy
import pickle
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from snugrl.algorithms.base import Algorithm
from snugrl.algorithms.build import policy_alone
from snugrl.algorithms.common import counters as count
from snugrl.algorithms.resolve import validate
from snugrl.compiling import flatten_tree, from_named_arrays, named_arrays, start_without_preallocating
from snugrl.config.keys import flatten
from snugrl.config.local_modules import collect_sources
from snugrl.config.references import OBJECT_PREFIX, Source, UserCode
from snugrl.config.settings import Settings
from snugrl.envs.adapters.registry import read_library_input
from snugrl.envs.observations import as_dicts
from snugrl.envs.script import Script, marked_as_failed
from snugrl.envs.spaces import describe
from snugrl.envs.spec import Spec
from snugrl.envs.step import Step
from snugrl.envs.team import STATE_KEY
from snugrl.errors import InputError
from snugrl.migrations import migrated_settings
from snugrl.networks.distributions import ILLEGAL
from snugrl.runs.folder import RunFolder
from snugrl.runs.policy_input import (
    as_agent_dict,
    filled_in,
    make_action,
    make_seat_step,
    make_step,
    seat_index,
    split_batch,
)
from snugrl.runs.stored_policies import hidden_by_agent, read_spec, stored_group
from snugrl.runs.stored_weights import (
    acting_algorithm,
    acting_code,
    find_policy,
    read_weights,
    weight_shapes,
)
from snugrl.system.files import FORMAT


def load_policy(
    folder: RunFolder, seed: int | None, step: int | str | None, *, trust_code: bool = False, name: str | None = None
) -> Policy:
    """The policy of a stored run, or the one called `name` of several. By default, the latest of its first seed."""
    start_without_preallocating()
    settings, spec = folder.read_settings(), read_spec(folder)
    seed = settings.seed if seed is None else seed
    checkpoint = find_policy(folder, settings, seed, step, partial(warnings.warn, stacklevel=4))
    if group := None if name is None else stored_group(folder, settings, name):
        settings, spec = policy_alone(settings, spec, group)
    code = acting_code(folder, settings, trust_code=trust_code)
    algorithm = acting_algorithm(settings, spec, code)
    with jax.enable_x64(False):
        weights = read_weights(checkpoint, weight_shapes(algorithm, spec), group.name if group else None)
    return Policy(settings, code, spec, algorithm, weights, seed, checkpoint.step)


class _Inputs(NamedTuple):
    """One call's observations, as a batch."""

    seat: int | None
    rows: list[tuple[Any, ...]]
    """The observation, mask and action of each, as they were given."""
    batched: bool
    carry: Any
    step: Step


class Policy:
    """A trained policy, which takes an env's own observations and gives its own actions.

    Get one from `snugrl.load` or `Agent.policy`. Each method takes one observation, or a batch with one more axis in
    front, and answers in kind. A multi-agent policy takes and gives dicts by agent, of the agents that are present.
    It can be pickled.
    """

    __module__ = "snugrl"  # Pickles name it by its public path.

    def __init__(
        self, settings: Settings, code: UserCode, spec: Spec, algorithm: Algorithm, weights: Any, seed: int, step: int
    ) -> None:
        self.seed = seed
        """The seed that it was trained with."""
        self.step = step
        """The steps that it was trained for."""
        self.greedy = settings.acts_greedily
        """Whether `act` takes the best action by default, or samples."""
        self._settings, self._code, self._spec, self._algorithm = settings, code, spec, algorithm
        self._weights, unflatten = flatten_tree(weights)
        self._parts = algorithm, weights
        self._hidden, self._hidden_from_critic = (hidden_by_agent(settings, spec, critic=x) for x in (False, True))
        self._counts = count.inference_counts(self.seed)

        def act(weights: list[Any], carry: Any, step: Step, counters: Any, greedy: bool) -> Any:
            return count.act_at(algorithm, unflatten(weights), carry, step, counters, greedy=greedy)[:2]

        self._act = jax.jit(act, static_argnums=4)
        self._query = jax.jit(lambda name, w, *rest: getattr(algorithm, name)(unflatten(w), *rest), static_argnums=0)
        self._memories: dict[int | None, tuple[Any, Any]] = {}
        """For each seat, the carry of every row, and which rows begin an episode next."""

    def reset(self, where: Any = None) -> None:
        """Call this at each episode's start: it clears a recurrent policy's hidden state.

        Args:
            where: In a batch, only these rows: a flag for each, or their indices.
        """
        if where is None:
            self._memories = {}
        for _, first in self._memories.values():
            try:
                first[np.asarray(where) if np.size(where) else []] = True
            except IndexError:
                message = (
                    f"where is {where!r:.80}, and the batch has {len(first)} rows. Give a bool for each, or indices."
                )
                raise InputError(message, code="invalid_argument") from None

    def act(self, obs: Any, mask: Any = None, *, greedy: bool | None = None, player: Any = None) -> Any:
        """Chooses a valid action.

        Args:
            obs: As the env gives it. Keys that are not among `net.actor_keys` may be left out.
            mask: Marks the legal actions, unless the observation holds it.
            greedy: True takes the best action, and False samples. By default it acts as it was scored.
            player: In a game, the seat that is to move. Each has a hidden state of its own.
        """
        spec, inputs, words = self._spec, self._inputs(obs, mask, None, player), count.as_words(self._counts.copy())
        greedy = self.greedy if greedy is None else bool(greedy)
        with jax.enable_x64(False):
            carry, action = self._act(self._weights, inputs.carry, inputs.step, words, greedy)
        self._memories[inputs.seat] = carry, np.zeros(len(inputs.rows), bool)
        self._counts[count.TICKS] += 1
        action = {name: np.asarray(array) for name, array in action.items()}
        if Script.failure and marked_as_failed(action).any():
            raise Script.failure
        if spec.players and inputs.seat is not None:
            return _in_kind(inputs, spec.players.members[inputs.seat].actions.for_envs(action))
        chosen = spec.for_envs(action)
        if spec.team:  # An env with Tuple spaces takes an action even of an agent that has ended.
            chosen = [
                {agent: each for agent, each in own.items() if agent in row[0]}
                if isinstance(row[0], Mapping)
                else tuple(own.values())
                for own, row in zip(chosen, inputs.rows, strict=True)
            ]
        return _in_kind(inputs, chosen)

    def probabilities(self, obs: Any, mask: Any = None, *, player: Any = None) -> Any:
        """The chance of each discrete action under `greedy=False`, several choices side by side as in a mask.

        Like `value`, `q_values` and `log_prob`, it does not advance a recurrent policy's hidden state. So call it
        before `act` on the same observation.

        Args:
            obs: As for `act`.
            mask: As for `act`.
            player: As for `act`.
        """
        layout = self._spec.actions
        if not layout.choices:
            message = f"Actions in {describe(layout.space)} have no probabilities to list. Use `log_prob`, or `act`."
            raise InputError(message, code="no_probabilities")
        inputs = self._inputs(obs, mask, None, player)
        chances = self._ask("probabilities", inputs, "no_probabilities")
        # Renormalised in 64 bits, since NumPy's `choice` refuses float32's rounding.
        chances /= np.repeat(np.add.reduceat(chances, layout.starts, -1), layout.choices, -1)
        return self._answer(inputs, chances, by_option=True)

    def value(self, obs: Any, mask: Any = None, *, player: Any = None) -> Any:
        """The expected discounted return, in the env's units: the critic's value, or the best legal Q-value.

        Args:
            obs: As for `act`. If a team's critic has learned from the env's global state, add that as `world_state`.
            mask: As for `act`.
            player: As for `act`.
        """
        inputs, team = self._inputs(obs, mask, None, player, self._hidden_from_critic), self._spec.team
        if not hasattr(self._algorithm, "value") and hasattr(self._algorithm, "q_values"):
            return self._answer(inputs, self._ask("q_values", inputs).max(-1))
        if team and team.state_size and self._settings.algo.critic_sees_state:
            for own in (as_agent_dict(self._spec, row[0]) for row in inputs.rows):
                if np.size(own.get(STATE_KEY, ())) != team.state_size:
                    message = f"This critic reads the global state. Add its {team.state_size} values as {STATE_KEY!r}."
                    raise InputError(message, code="invalid_observation")
        return self._answer(inputs, self._ask("value", inputs))

    def q_values(self, obs: Any, mask: Any = None, *, player: Any = None) -> Any:
        """Each discrete action's Q-value in the env's units, or minus infinity if it is illegal.

        With several choices there is one for each combination, in which the last choice varies fastest.

        Args:
            obs: As for `act`.
            mask: As for `act`.
            player: As for `act`.
        """
        inputs = self._inputs(obs, mask, None, player)
        return self._answer(inputs, self._ask("q_values", inputs), by_option=len(self._spec.actions.choices) == 1)

    def log_prob(self, obs: Any, action: Any, mask: Any = None, *, player: Any = None) -> Any:
        """The log-probability of an action under `greedy=False`. If it is continuous, its density in the env's units.

        Args:
            obs: As for `act`.
            action: As the env takes it.
            mask: As for `act`.
            player: As for `act`.
        """
        spec, inputs = self._spec, self._inputs(obs, mask, action, player)
        layouts = [member.actions for member in (spec.group.members if spec.group else [spec])]
        if any(layout.continuous != spec.actions.continuous for layout in layouts):
            message = "These agents differ in their number of continuous actions, so log_prob cannot tell them apart."
            raise InputError(message, code="not_in_policy")
        chosen = _concatenated([make_action(spec, inputs.seat, row[2]) for row in inputs.rows])
        if hasattr(self._algorithm, "log_prob") or len(spec.actions.choices) != 1 or spec.actions.continuous:
            log_prob = self._ask("log_prob", inputs, "not_in_policy", chosen)
        else:
            with np.errstate(divide="ignore"):
                log_prob = np.log(
                    np.take_along_axis(self._ask("probabilities", inputs), chosen["discrete"], -1)[..., 0]
                )
        scales = np.array([layout.log_scale for layout in layouts])
        log_prob = np.where(log_prob < ILLEGAL / 2, -np.inf, log_prob)
        return self._answer(inputs, log_prob - (scales if spec.team else scales[inputs.seat or 0]))

    def __getstate__(self) -> dict[str, Any]:
        """Plain data and arrays, with nothing of the env's settings, which may hold secrets."""
        names = self._settings.policy_code
        code = collect_sources(names, self._code, search=False)
        objects = {name: each for name, each in code.objects.items() if OBJECT_PREFIX + name in names}
        if lacking := [
            name for name in names if name.startswith(OBJECT_PREFIX) and name[len(OBJECT_PREFIX) :] not in objects
        ]:
            raise pickle.PicklingError(f"This policy needs its {lacking[0]}, which cannot be pickled.")
        acting = self._settings.for_acting()
        data = {"data": "unknown"} if acting.algo.abilities.offline else {}
        kept = ("algo.", "net.", "envs", "replay.capacity", "policies", "selfplay.tell_seats")
        return {
            "format": FORMAT,
            "settings": {key: x for key, x in flatten(acting.as_dict()).items() if key.startswith(kept)} | data,
            "objects": objects,
            "sources": {
                path: (each.text, str(each.file), each.modules, each.entry) for path, each in code.sources.items()
            },
            "spec": self._spec.to_json(),
            "weights": named_arrays(self._parts[1]),
            "memories": {seat: (named_arrays(carry), first) for seat, (carry, first) in self._memories.items()},
            "counts": self._counts,
            **{name: getattr(self, name) for name in ("seed", "step", "greedy")},
        }

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        start_without_preallocating()
        settings = validate(migrated_settings(state["settings"], state["format"]) | {"env": "unknown"})
        sources = {path: Source(text, Path(file), *rest) for path, (text, file, *rest) in state["sources"].items()}
        spec, code = Spec.from_json(state["spec"]), UserCode(state["objects"], sources)
        algorithm = acting_algorithm(settings, spec, code)
        with jax.enable_x64(False):
            weights = from_named_arrays(weight_shapes(algorithm, spec), state["weights"])
            Policy.__init__(self, settings, code, spec, algorithm, weights, state["seed"], state["step"])
            for seat, (carry, first) in state["memories"].items():
                self._memories[seat] = from_named_arrays(algorithm.initial_carry(len(first)), carry), np.array(first)
        self.greedy, self._counts[:] = state["greedy"], state["counts"]

    def __copy__(self) -> Policy:
        """It shares the weights and the compiled functions, and has a hidden state and a random stream of its own."""
        other = object.__new__(Policy)
        vars(other).update(vars(self), _counts=self._counts.copy())
        other._memories = {seat: (carry, first.copy()) for seat, (carry, first) in self._memories.items()}
        return other

    def _with_weights(self, weights: Any, step: int) -> Policy:
        other = copy.copy(self)
        other._weights, other._parts, other.step = flatten_tree(weights)[0], (self._algorithm, weights), step
        other._counts = count.inference_counts(self.seed)
        other.reset()
        return other

    def _seat(self, player: Any) -> int | None:
        players, selfplay = self._spec.players, self._settings.selfplay
        # Unless the user asked for the seats to be told apart, like seats need no name.
        if player is None and players and players.apart and selfplay and selfplay.tell_seats is None:
            player = players.agents[seat_index(Spec.of_game(replace(players, apart=False), None), None) or 0]
            message = f"This policy tells the seats apart, and plays as {player!r}. For another seat, give player."
            warnings.warn(message, stacklevel=4)
        return seat_index(self._spec, player)

    def _inputs(self, obs: Any, mask: Any, action: Any, player: Any, hidden: Any = None) -> _Inputs:
        """`hidden` are each agent's leaves that need not be given. By default, those that its actor does not see."""
        spec, seat = self._spec, self._seat(player)
        own = spec.players.members[seat] if spec.players and seat is not None else spec
        if not spec.group:
            obs, mask = read_library_input(spec, as_dicts(obs, spec.observation_space), mask)
        batch = split_batch(own, obs, mask, action)
        rows = batch or [(obs, mask, action)]
        whole = [(filled_in(spec, seat, row[0], hidden or self._hidden), row[1]) for row in rows]
        step = _concatenated([make_step(spec, *x) if seat is None else make_seat_step(spec, seat, *x) for x in whole])
        carry, first = self._memories.get(seat, ((), ()))
        if len(first) != len(rows):
            if jax.tree.leaves(carry):
                message = f"This policy remembers {len(first)} episodes, and got {len(rows)} rows. Call reset() first."
                raise InputError(message, code="invalid_observation")
            with jax.enable_x64(False):
                carry, first = self._algorithm.initial_carry(len(rows)), np.ones(len(rows), bool)
        return _Inputs(seat, rows, batch is not None, carry, step._replace(first=np.array(first)))

    def _ask(self, method: str, inputs: _Inputs, code: str = "not_in_policy", *more: Any) -> Any:
        if not hasattr(self._algorithm, method):
            has = [
                name for name in ("probabilities", "value", "q_values", "log_prob") if hasattr(self._algorithm, name)
            ]
            message = f"A policy of {self._settings.algo.name} has no {method}. It has {', '.join(['act', *has])}."
            if self._settings.has_own_policies:
                message = f"Not every policy of this run has {method}. Load one that does, with policy=NAME."
            raise InputError(message, code=code)
        with jax.enable_x64(False):
            return np.array(self._query(method, self._weights, inputs.carry, inputs.step, *more), np.float64)

    def _answer(self, inputs: _Inputs, values: Any, *, by_option: bool = False) -> Any:
        """`values` as the caller's batch, team or seat has them. If `by_option`, their last axis is as in a mask."""
        team, group = self._spec.team, self._spec.group

        def own(array: Any, member: int | None) -> Any:
            array = array[group.mask_indices[member]] if by_option and group and member is not None else array
            return array if array.ndim else float(array)

        if not team:
            return _in_kind(inputs, [own(each, inputs.seat) for each in values])
        present = (as_agent_dict(self._spec, row[0]) for row in inputs.rows)
        return _in_kind(
            inputs,
            [
                {agent: own(each[index], index) for index, agent in enumerate(team.agents) if agent in there}
                for each, there in zip(values, present, strict=True)
            ],
        )


def _concatenated(trees: Sequence[Any]) -> Any:
    return trees[0] if len(trees) == 1 else jax.tree.map(lambda *leaves: np.concatenate(leaves), *trees)


def _in_kind(inputs: _Inputs, answers: Sequence[Any]) -> Any:
    """One answer, or those of a batch: stacked, unless its rows have different agents."""
    if not inputs.batched:
        return answers[0]
    if isinstance(answers[0], Mapping) and any(each.keys() != answers[0].keys() for each in answers):
        return list(answers)
    return jax.tree.map(lambda *leaves: np.stack(leaves), *answers)

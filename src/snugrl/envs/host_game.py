"""Games for self-play, as one host env whose every step is a move by whichever player is next."""

from __future__ import annotations

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from snugrl.envs import host_team
from snugrl.envs.host_env import HostEnv, read_reward, wrapper_attr
from snugrl.envs.info import Info, numbers_in
from snugrl.envs.lazy import np
from snugrl.envs.observations import ObservationWriter
from snugrl.envs.precision import RoundedLeaves
from snugrl.envs.spec import MASK_KEY, MaskSource, Spec
from snugrl.envs.step import Step
from snugrl.envs.team import AgentId, Team
from snugrl.envs.tracebacks import user_errors
from snugrl.errors import InputError


class Turn(NamedTuple):
    """The player to move, and what it observes."""

    mover: int = -1
    obs: Any = None
    mask: Any = None
    legal_actions: Sequence[int] | None = None
    """By number, in place of a mask."""
    final: bool = False
    """Whether its game was truncated, so that the mask may be empty."""


GAME_OVER = Turn()


class InformationState(NamedTuple):
    """A point in a game at which a player decides, as far as that player can tell."""

    turn: Turn
    previous: str | None
    """The same player's information state a turn before, whose hidden state a recurrent policy starts from."""


class GameTree(NamedTuple):
    """All information states of a small game."""

    levels: list[dict[str, InformationState]]
    """By the number of turns that the player has had, and then by name."""
    exploitability: Callable[[dict[str, list[tuple[int, float]]]], float]
    """Of a tabular policy, which has (action, probability) pairs for each information state."""


class HostGame(HostEnv, ABC):
    """A game, with the rewards and the ending of one `seat`. It is played out even if that seat leaves it early."""

    def __init__(self, env: Any, num_players: int) -> None:
        self._env, self._num_players = env, num_players
        self.seat = 0
        """Set before each reset."""
        self.payoffs: Sequence[float] = ()
        """Every player's rewards so far."""
        self._truncated_turn: Turn | None = None
        """What `seat` observed last, if its game was truncated."""
        self._turn, self._seat_return = GAME_OVER, 0.0
        self._members: tuple[Spec, ...] = ()
        self._shared_actions = True

    @abstractmethod
    def _new_game(self, seed: int) -> Turn: ...

    @abstractmethod
    def _move(self, action: Any) -> Turn:
        """Plays the mover's action, and brings `payoffs` up to date. Returns GAME_OVER at the end."""

    @abstractmethod
    def spec(self, info: Any) -> Spec: ...

    def set_players(self, players: Team) -> None:
        """Tells it the players of its Spec, which may have been read from another copy."""
        self._members, self._shared_actions = players.members, players.same_action_space

    def reset(self, seed: int) -> tuple[Any, Any]:
        self.payoffs, self._seat_return, self._truncated_turn = [0.0] * self._num_players, 0.0, None
        self._turn = self._new_game(seed)
        return self._turn, None

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, Any]:
        # A game that the deal decides still takes one step, which pays it.
        if (mover := self._turn.mover) >= 0:
            self._turn = self._move(
                action if self._shared_actions else self._members[mover].actions.for_env(action, np)
            )
        total = float(self.payoffs[self.seat])
        reward, self._seat_return = total - self._seat_return, total
        if self._turn.mover >= 0:
            return self._turn, reward, False, False, None
        return self._truncated_turn or GAME_OVER, reward, self._truncated_turn is None, True, None

    def result(self) -> tuple[bool, bool]:
        """Whether `seat` has won, and whether it has drawn. A lone player is measured against 0."""
        payoffs = self.payoffs if self._num_players > 1 else (*self.payoffs, 0.0)
        return bool(self.payoffs[self.seat] == max(payoffs) > min(payoffs)), bool(max(payoffs) == min(payoffs))


class NamedAgentsGame(HostGame):
    """A game whose env names its players in `possible_agents`, and has spaces, rewards and infos by agent."""

    payoffs: list[float]

    def __init__(self, env: Any) -> None:
        self._agents = host_team.possible_agents(env)
        super().__init__(env, len(self._agents))
        self._seats = {agent: seat for seat, agent in enumerate(self._agents)}
        self._infos: Mapping[AgentId, Any] = {}
        self._mask_source: MaskSource | None = None
        """Where masks come from if neither the observations nor the infos have them."""

    def spec(self, info: Any) -> Spec:
        with user_errors(host_team.READING_SPACES, "invalid_env"):
            obs = self._first_observations()
            members = host_team.agent_specs(self._env, self._agents, self._infos, obs, self._mask_source)
            return Spec.of_game(Team(self._agents, members), None)

    def episode_info(self, info: Any) -> Info:
        return numbers_in(self._infos.get(self._agents[self.seat]))

    @abstractmethod
    def _first_observations(self) -> Mapping[AgentId, Any]: ...

    def _seat_of(self, agent: AgentId) -> int:
        if agent not in self._seats:
            raise host_team.unknown_agent(agent)
        return self._seats[agent]

    def _add_rewards(self, rewards: Mapping[AgentId, Any]) -> None:
        for agent, reward in rewards.items():
            if type(reward) is not int or reward:
                self.payoffs[self._seat_of(agent)] += read_reward(reward)

    def _turn_of(self, agent: AgentId, obs: Any) -> Turn:
        seat, info = self._seat_of(agent), self._infos.get(agent)
        if not self._members:
            return Turn(seat, obs)
        if not (source := self._members[seat].mask):
            host_team.refuse_late_mask(self._members[seat], info)
            return Turn(seat, obs)
        if source == "method":
            return Turn(seat, obs, wrapper_attr(self._env, "action_masks")())
        holder = obs if source == "obs" else info
        if not isinstance(holder, Mapping) or holder.get(MASK_KEY) is None:
            message = f'Agent {agent}: {source}["{MASK_KEY}"] is missing. Give it on every turn.'
            raise InputError(message, code="missing_mask")
        return Turn(seat, obs, holder[MASK_KEY])

    def _final_turn(self, obs: Any) -> Turn:
        """What `seat` observes as its game is truncated, with its mask if the env still gives one."""
        agent, mask = self._agents[self.seat], None
        # `action_masks()` answers for whoever is selected.
        if self._members and (self._members[self.seat].mask != "method" or self._env.agent_selection == agent):
            with suppress(Exception):
                mask = self._turn_of(agent, obs).mask
        return copy.deepcopy(Turn(self.seat, obs, mask, final=True))


class SimultaneousGame(NamedAgentsGame):
    """A game with the parallel API. Players are asked in turn, and the env gets no action before it gets them all."""

    def _new_game(self, seed: int) -> Turn:
        self._obs, self._infos = host_team.read_reset(self._env.reset(seed=seed))
        return self._start_round(list(self._env.agents))

    def _first_observations(self) -> Mapping[AgentId, Any]:
        return self._obs  # type: ignore[no-any-return]

    def _move(self, action: Any) -> Turn:
        self._actions[self._waiting.pop(0)] = action
        if self._waiting:
            return self._turn_of(self._waiting[0], self._obs[self._waiting[0]])
        self._obs, rewards, terminated, truncated, self._infos = host_team.read_step(self._env.step(self._actions))
        self._add_rewards(rewards)
        if truncated.get(own := self._agents[self.seat]) and not terminated.get(own):
            self._truncated_turn = self._final_turn(self._obs[own]) if own in self._obs else GAME_OVER
        return self._start_round(
            [each for each in self._env.agents if not (terminated.get(each) or truncated.get(each))]
        )

    def _start_round(self, agents: list[AgentId]) -> Turn:
        host_team.require_observations(agents, self._obs)
        self._waiting, self._actions = agents, dict[AgentId, Any]()
        return self._turn_of(agents[0], self._obs[agents[0]]) if agents else GAME_OVER


class GameWriter:
    """Writes one game's Turn into its row of a Step."""

    def __init__(self, players: Team, step: Step, rounded: RoundedLeaves | None = None) -> None:
        self._players, self._legal, self._mover = players, step.legal, step.mover
        self._writers = [
            ObservationWriter(member, {own: step.obs[name] for own, name in players.names(index).items()}, rounded)
            for index, member in enumerate(players.members)
        ]
        self._obs, self._heterogeneous = list(step.obs.values()), max(players.obs_groups) > 0

    def write(self, turn: Turn, row: int) -> None:
        mover = self._mover[row] = turn.mover
        if mover < 0 or self._heterogeneous:
            for array in self._obs:
                array[row] = 0
        try:
            if mover >= 0:
                self._writers[mover].write(turn.obs, row)
            if self._legal is not None:
                self._write_mask(turn, self._legal[row])
        except InputError as error:
            raise InputError(f"Agent {self._players.agents[mover]}: {error}", code=error.code) from None

    def _write_mask(self, turn: Turn, legal: Any) -> None:
        players, actions = self._players, turn.legal_actions
        if actions is not None:
            if not actions or min(actions) < 0 or max(actions) >= len(legal):
                raise InputError(
                    f"The legal actions are {list(actions)!r:.80}, in a game that is not over. "
                    f"Give at least one, numbered from 0 to {len(legal) - 1}.",
                    code="invalid_mask" if actions else "empty_mask",
                )
            legal.fill(False)
            legal.put(actions, True)
            return
        legal[:] = True if turn.mover < 0 else players.full_masks[turn.mover]
        if turn.mask is not None:
            mask = players.members[turn.mover].actions.read_mask(turn.mask, final=turn.final)
            legal[players.mask_indices[turn.mover]] = mask


def unflatten(obs: Any, shape: tuple[int, ...]) -> Any:
    """Game libraries give some observations flat that they declare with a shape."""
    try:
        array = np.asarray(obs, np.float32)
    except (ValueError, TypeError):
        return obs  # Its writer says what came.
    return array.reshape(shape) if array.shape != shape and array.shape == (math.prod(shape),) else array


def require_flags(mask: Any, source: str) -> None:
    """Game libraries list legal actions by number, which is easily passed to a policy in place of a mask."""
    if mask is None:
        raise InputError(f"This policy was trained with action masks. Pass mask={source}.", code="missing_mask")
    if np.ndim(mask) == 1 and not np.isin(mask, (0, 1)).all():
        message = f"The mask is {mask!r:.80}. Give 1 for each legal action and 0 for the others, not their numbers."
        raise InputError(message, code="invalid_mask")

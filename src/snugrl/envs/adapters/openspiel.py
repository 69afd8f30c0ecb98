"""OpenSpiel: `openspiel/NAME`, and its game objects."""

from __future__ import annotations

import importlib.util
import random
from typing import Any

from snugrl.envs.adapter import Adapter, require_name
from snugrl.envs.host_game import GAME_OVER, GameTree, HostGame, InformationState, Turn, require_flags, unflatten
from snugrl.envs.lazy import np
from snugrl.envs.spaces import make_leaf
from snugrl.envs.spec import Spec
from snugrl.envs.team import Team
from snugrl.errors import InputError

_CHANCE, _SIMULTANEOUS, _TERMINAL = -1, -2, -4
_NO_ACTION = -1
_MAX_TREE_STATES = 20_000


class OpenSpielAdapter(Adapter):
    """The adapter for OpenSpiel. A name may have parameters, as in `openspiel/kuhn_poker(players=3)`."""

    prefixes = game_prefixes = ("openspiel/",)
    extra = "games"
    packages = ("open-spiel",)
    mask_source = "openspiel"

    def make(self, library: str, name: str, env_args: dict[str, Any]) -> Any:
        pyspiel = self.require("pyspiel", f"openspiel/{name}")
        name, bracket, parameters = name.partition("(")
        name = require_name(name, pyspiel.registered_names(), "OpenSpiel has no game") + bracket + parameters
        return pyspiel.load_game(name, env_args) if env_args else pyspiel.load_game(name)

    def takes(self, env: Any) -> bool:
        return hasattr(env, "new_initial_state")

    def adapt(self, env: Any, params: Any, trains_team: bool | None) -> HostGame:
        return OpenSpielGame(env)

    def policy_input(self, spec: Spec, obs: Any, mask: Any) -> tuple[Any, Any]:
        require_flags(mask, "state.legal_actions_mask()")
        return unflatten(obs, spec.obs["obs"].shape), mask

    def game_tree(self, rules: str) -> GameTree | None:
        """Only of a sequential game whose chance moves have known probabilities."""
        pyspiel = importlib.util.find_spec("pyspiel") and importlib.import_module("pyspiel")
        if not pyspiel or rules.partition("(")[0] not in pyspiel.registered_names():
            return None
        game = pyspiel.load_game(rules)
        kind = game.get_type()
        exact = kind.dynamics.name == "SEQUENTIAL" and kind.chance_mode.name != "SAMPLED_STOCHASTIC"
        if exact and kind.provides_information_state_string and (levels := _information_states(game)) is not None:
            return GameTree(levels, lambda policy: float(pyspiel.nash_conv(game, policy) / game.num_players()))
        return None


def _information_states(game: Any) -> list[dict[str, InformationState]] | None:
    """By depth-first search. None if the game is too large."""
    adapted, levels, states = OpenSpielGame(game), list[dict[str, InformationState]](), 1
    stack: list[tuple[Any, dict[int, tuple[str | None, int]]]] = [(game.new_initial_state(), {})]
    while stack:
        state, histories = stack.pop()
        actions = state.legal_actions()
        if (states := states + len(actions)) > _MAX_TREE_STATES:
            return None
        if (player := state.current_player()) >= 0:
            name, (previous, depth) = state.information_state_string(), histories.get(player, (None, 0))
            if depth == len(levels):
                levels.append({})
            if name not in levels[depth]:
                levels[depth][name] = InformationState(adapted.turn_of(state, player), previous)
            histories = histories | {player: (name, depth + 1)}
        stack += [(state.child(action), histories) for action in actions]
    return levels


class OpenSpielGame(HostGame):
    """An OpenSpiel game. It makes the chance moves, and asks simultaneous players in turn."""

    def __init__(self, game: Any) -> None:
        super().__init__(game, game.num_players())
        kind = game.get_type()
        self._info_state = kind.provides_information_state_tensor
        if kind.dynamics.name == "MEAN_FIELD" or not (self._info_state or kind.provides_observation_tensor):
            message = f"{game} has no players that observe tensors, so no network can play it. Pick another."
            raise InputError(message, code="invalid_env")
        self._shape = (game.information_state_tensor_size(),) if self._info_state else game.observation_tensor_shape()
        self._simultaneous = kind.dynamics.name == "SIMULTANEOUS"
        self._chance = random.Random()
        self._joint_action: list[int] | None = None

    def spec(self, info: Any) -> Spec:
        game, seats = self._env, tuple(range(self._num_players))
        observations = make_leaf("Box", np.float32, self._shape, -np.inf, np.inf)
        actions = make_leaf("Discrete", np.int64, (), 0, game.num_distinct_actions() - 1)
        players = Team(seats, (Spec(observations, actions, "openspiel"),) * len(seats))
        moves = game.max_game_length() * (len(seats) if self._simultaneous else 1)
        return Spec.of_game(players, moves if moves > 0 else None, str(game))

    def turn_of(self, state: Any, player: int) -> Turn:
        tensor = state.information_state_tensor(player) if self._info_state else state.observation_tensor(player)
        obs = np.fromiter(tensor, np.float32, len(tensor))
        return Turn(player, obs if self._info_state else obs.reshape(self._shape), None, state.legal_actions(player))

    def close(self) -> None:
        """A game holds only rules, which other copies may share."""

    def _new_game(self, seed: int) -> Turn:
        self._chance.seed(seed)
        self._state, self._joint_action = self._env.new_initial_state(), None
        return self._next_turn()

    def _move(self, action: Any) -> Turn:
        if self._joint_action is None:
            self._state.apply_action(action)
        else:
            self._joint_action.append(action)
        return self._next_turn()

    def _next_turn(self) -> Turn:
        state = self._state
        while (player := state.current_player()) in (_CHANCE, _SIMULTANEOUS):
            if player == _CHANCE:
                outcomes, probabilities = zip(*state.chance_outcomes(), strict=True)
                state.apply_action(self._chance.choices(outcomes, probabilities)[0])
                continue
            actions = self._joint_action = self._joint_action or []
            while len(actions) < self._num_players and not state.legal_actions(len(actions)):
                actions.append(_NO_ACTION)
            if (player := len(actions)) < self._num_players:
                break
            state.apply_actions(actions)
            self._joint_action = None
        self.payoffs = state.returns()
        return GAME_OVER if player == _TERMINAL else self.turn_of(state, player)

"""RLCard: `rlcard/NAME`, and card games with its API."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from snugrl.envs.adapter import Adapter, require_name
from snugrl.envs.host_game import GAME_OVER, HostGame, Turn, require_flags, unflatten
from snugrl.envs.host_team import READING_SPACES
from snugrl.envs.lazy import np
from snugrl.envs.spaces import make_leaf
from snugrl.envs.spec import Spec
from snugrl.envs.team import Team
from snugrl.envs.tracebacks import user_errors
from snugrl.errors import InputError


class RlcardAdapter(Adapter):
    """The adapter for RLCard. A loaded policy takes its whole state dict as the observation."""

    prefixes = game_prefixes = ("rlcard/",)
    extra = "games"
    packages = ("rlcard",)
    mask_source = "rlcard"

    def make(self, library: str, name: str, env_args: dict[str, Any]) -> Any:
        rlcard = self.require("rlcard", f"rlcard/{name}")
        name = require_name(name, rlcard.envs.registration.registry.env_specs, "RLCard has no game")
        env = rlcard.make(name, config=env_args)
        # RLCard ignores what it does not read, and reads the settings of only some of the games that declare any.
        read = set(getattr(env, "default_game_config", ())) if name.endswith(("holdem", "blackjack")) else set()
        if unread := sorted(set(env_args) - read):
            message = f"RLCard's {name} has no setting {unread[0]}. It has: {', '.join(sorted(read)) or 'none'}."
            raise InputError(message, code="invalid_env_args")
        return env

    def takes(self, env: Any) -> bool:
        return hasattr(env, "get_payoffs") and (hasattr(env, "state_shape") or not hasattr(env, "action_space"))

    def adapt(self, env: Any, params: Any, trains_team: bool | None) -> HostGame:
        return RlcardGame(env)

    def policy_input(self, spec: Spec, obs: Any, mask: Any) -> tuple[Any, Any]:
        legal_actions = mask if isinstance(mask, Mapping) else None
        if isinstance(obs, Mapping) and "obs" in obs:
            obs, legal_actions = obs["obs"], obs.get("legal_actions") if mask is None else legal_actions
        if legal_actions is not None:
            mask = np.isin(np.arange(spec.actions.mask_size), list(legal_actions))
        require_flags(mask, 'state["legal_actions"]')
        return unflatten(obs, spec.obs["obs"].shape), mask


class RlcardGame(HostGame):
    """An RLCard env, which gives its payoffs only at the end."""

    def __init__(self, env: Any) -> None:
        needed = ("num_players", "num_actions", "state_shape", "reset", "step", "is_over", "seed")
        if missing := [name for name in needed if not hasattr(env, name)]:
            message = f"The env has RLCard's get_payoffs, and no {', '.join(missing)}. Add what is missing."
            raise InputError(message, code="invalid_env")
        super().__init__(env, int(env.num_players))
        shapes = list(env.state_shape)
        if len(shapes) != self._num_players or not all(np.ndim(shape) == 1 for shape in shapes):
            message = f"state_shape is {shapes}. Give a shape for each of the {self._num_players} players."
            raise InputError(message, code="invalid_env")
        self._shapes = [tuple(map(int, shape)) for shape in shapes]
        # RLCard's own `seed` builds a generator, which takes longer than a game of Leduc.
        self._reseeds = getattr(env.seed, "__module__", "") == "rlcard.envs.env" and hasattr(env, "np_random")
        # No-limit hold'em would keep the dealer that it drew for its first game, which no later seed could repeat.
        self._draws_dealer = getattr(getattr(env, "game", None), "dealer_id", 0) is None

    def spec(self, info: Any) -> Spec:
        with user_errors(READING_SPACES, "invalid_env"):
            actions = make_leaf("Discrete", np.int64, (), 0, self._env.num_actions - 1)
            spaces = (make_leaf("Box", np.float32, shape, -np.inf, np.inf) for shape in self._shapes)
            members = tuple(Spec(space, actions, "rlcard") for space in spaces)
        return Spec.of_game(Team(tuple(range(self._num_players)), members), None)

    def close(self) -> None:
        super().close()
        if self._draws_dealer:  # So that a live instance is adapted in the same way next time.
            self._env.game.dealer_id = None

    def _new_game(self, seed: int) -> Turn:
        (self._env.np_random if self._reseeds else self._env).seed(seed)
        if self._draws_dealer:
            self._env.game.dealer_id = None
        return self._next_turn(self._env.reset())

    def _move(self, action: Any) -> Turn:
        return self._next_turn(self._env.step(action))

    def _next_turn(self, result: Any) -> Turn:
        if self._env.is_over():
            self.payoffs = [float(payoff) for payoff in self._env.get_payoffs()]
            if len(self.payoffs) != self._num_players:
                message = f"get_payoffs gave {self.payoffs}. Give one for each of the {self._num_players} players."
                raise InputError(message, code="invalid_reward")
            return GAME_OVER
        state, player = result
        if not isinstance(state, Mapping) or "obs" not in state or "legal_actions" not in state:
            message = 'reset and step must return a state with "obs" and "legal_actions", and who moves next.'
            raise InputError(message, code="invalid_env_output")
        if not 0 <= player < self._num_players:
            message = f"Player {player} is to move. Number the {self._num_players} players from 0."
            raise InputError(message, code="unknown_agent")
        return Turn(int(player), unflatten(state["obs"], self._shapes[player]), None, list(state["legal_actions"]))

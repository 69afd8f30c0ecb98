"""Pgx (Koyamada et al. 2023): `pgx/NAME`, and envs with its API."""

from __future__ import annotations

from typing import Any

from snugrl.envs.adapter import Adapter, require_name
from snugrl.envs.host_game import require_flags
from snugrl.envs.jax_agent_env import JaxAgentEnv, Transition
from snugrl.envs.jax_game import GameView, HostedJaxGame, JaxGame
from snugrl.envs.lazy import jax, jnp, np
from snugrl.envs.spaces import make_leaf
from snugrl.envs.spec import Spec
from snugrl.envs.tracebacks import user_errors
from snugrl.errors import InputError

_MASK_SOURCE = "pgx"


class PgxAdapter(Adapter):
    """The adapter for Pgx. Its games train by self-play, and those for one player as any JAX env."""

    prefixes = ("pgx/",)
    extra = "pgx"
    packages = ("pgx",)
    mask_source = _MASK_SOURCE

    def __init__(self) -> None:
        self._last: tuple[bytes, PgxGame] | None = None

    def make(self, library: str, name: str, env_args: dict[str, Any]) -> Any:
        pgx = self.require("pgx", f"pgx/{name}")
        name = require_name(name, pgx.available_envs(), "Pgx has no env")
        # `make` takes no arguments, and gives Go those that its name stands for.
        named = {"go_9x9": {"size": 9, "komi": 7.5}, "go_19x19": {"size": 19, "komi": 7.5}}.get(name, {})
        return type(pgx.make(name))(**named | env_args) if env_args else pgx.make(name)

    def takes(self, env: Any) -> bool:
        return all(hasattr(type(env), name) for name in ("init", "step", "observe", "num_players"))

    def adapt(self, env: Any, params: Any, trains_team: bool | None) -> PgxEnv | HostedJaxGame:
        import cloudpickle

        if params is not None:
            raise InputError("A Pgx env takes no parameters. Give it alone.", code="invalid_env")
        if env.num_players == 1:
            return PgxEnv(env)
        # Equal copies share one game, which is then traced and compiled once.
        with user_errors("Tracing the env", "env_trace_failed"):
            rules = cloudpickle.dumps(env)
            if not self._last or self._last[0] != rules:
                self._last = rules, PgxGame(env)
        return HostedJaxGame(self._last[1])

    def policy_input(self, spec: Spec, obs: Any, mask: Any) -> tuple[Any, Any]:
        require_flags(mask, "state.legal_action_mask")
        return obs, mask


def _read_spec(env: Any) -> Spec:
    state = jax.eval_shape(lambda: env.init(jax.random.PRNGKey(0)))
    obs, (options,) = state.observation, state.legal_action_mask.shape
    bounds = (0, 1) if obs.dtype == bool else (-np.inf, np.inf)
    observations = make_leaf("Box", bool if obs.dtype == bool else np.float32, obs.shape, *bounds)
    return Spec(observations, make_leaf("Discrete", np.int32, (), 0, options - 1), _MASK_SOURCE)


class PgxGame(JaxGame):
    """A Pgx game. Pgx numbers the players at random, so seats count from the one that moves first."""

    def __init__(self, env: Any) -> None:
        self._env, self.num_players, self.member = env, env.num_players, _read_spec(env)

    def new_game(self, key: Any) -> tuple[Any, GameView]:
        state = self._env.init(jax.random.key_data(key))
        return self._with_view(state, state.current_player)

    def move(self, state: Any, action: Any, key: Any) -> tuple[Any, GameView]:
        own, first = state
        return self._with_view(self._env.step(own, jnp.int32(action), jax.random.key_data(key)), first)

    def _with_view(self, state: Any, first: Any) -> tuple[Any, GameView]:
        mover = jnp.where(state.terminated | state.truncated, -1, (state.current_player - first) % self.num_players)
        obs, rewards = state.observation.astype(self.member.obs["obs"].dtype), jnp.roll(state.rewards, -first)
        view = GameView(mover, obs, state.legal_action_mask, rewards, state.truncated & ~state.terminated)
        return (state, first), view


class PgxEnv(JaxAgentEnv):
    """A Pgx env for one player, such as 2048 or MinAtar's."""

    def __init__(self, env: Any) -> None:
        self._env = env
        super().__init__()

    def read_spec(self, params: Any) -> Spec:
        return _read_spec(self._env)

    def first(self, key: Any, params: Any) -> tuple[Any, Any]:
        state = self._env.init(jax.random.key_data(key))
        return state.observation, state

    def transition(self, key: Any, state: Any, action: Any, params: Any) -> Transition:
        state = self._env.step(state, action, jax.random.key_data(key))
        return Transition(state.observation, state, state.rewards, state.terminated, state.truncated, {})

    def mask_in(self, obs: Any, state: Any) -> Any:
        return state.legal_action_mask

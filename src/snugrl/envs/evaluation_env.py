"""The env that evaluation plays, where that is not the training env."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

from snugrl.config.references import UserCode
from snugrl.config.settings import Settings
from snugrl.envs.factory import build_env
from snugrl.envs.host_env import HostEnv
from snugrl.envs.host_vector import HostVector
from snugrl.envs.jax_env import JaxEnv
from snugrl.envs.spaces import leaves
from snugrl.envs.spec import Spec
from snugrl.envs.vector.env_calls import closing_env, env_call
from snugrl.errors import InputError
from snugrl.seeding import reset_seed
from snugrl.system.heartbeat import BUILD, RESET, Heartbeat


class EvalEnv(NamedTuple):
    """What an evaluator needs to know of its env."""

    spec: Spec
    """Its Steps have the layout of the training env's."""
    jax_env: JaxEnv | None
    is_vector: bool = False
    num_envs: int | None = None
    """Of a vector env that sets its own size."""


def probe_eval_env(settings: Settings, code: UserCode, trained: Spec, beat: Heartbeat) -> EvalEnv:
    """Builds one copy of the evaluation's env, and refuses it unless a policy for `trained` can play it."""
    elsewhere, index = settings.for_evaluation(), settings.envs
    with env_call(beat, BUILD, index):
        env = build_env(elsewhere, code, index)
    if isinstance(env, HostEnv):
        with closing_env(env, beat, index):
            with env_call(beat, RESET, index):
                _, info = env.reset(reset_seed(0, "probe", 0, 0))
            found = env.spec(info)
    else:
        found = env.spec
    if _layout(found) != _layout(trained):
        raise InputError(
            f"A policy for {settings.env} cannot play the evaluation's env, {elsewhere.env}.\n"
            f"  training:   {trained}\n  evaluation: {found}\n"
            "Give both the same actions, and observations of the same shapes. Only a Box's bounds may differ.",
            code="eval_env_mismatch",
        )
    if found.players and trained.players:
        players = replace(found.players, apart=trained.players.apart, by_seat=trained.players.by_seat)
        found = Spec.of_game(players, found.max_steps, found.rules)
    if isinstance(env, HostVector):
        return EvalEnv(found, None, True, None if env.resizable else env.num_envs)
    return EvalEnv(found, None if isinstance(env, HostEnv) else env)


def _layout(spec: Spec) -> Any:
    if group := spec.group:
        kinds = replace(group, apart=False).obs_groups
        return bool(spec.team), group.state_size, kinds, list(map(_layout, group.members))
    obs = {name: (leaf.shape, leaf.stored_dtype, leaf.kind == "Box" or str(leaf)) for name, leaf in spec.obs.items()}
    actions = [(path, leaf.kind, leaf.low.tolist(), leaf.high.tolist()) for path, leaf in leaves(spec.action_space)]
    return obs, actions, bool(spec.mask)

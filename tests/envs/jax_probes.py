"""One probe in the interface of each JAX library: 1 a step, and cut off after 4 steps unless it `terminates`."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

from snugrl.extend import ParamBatch

LIMIT = 4


class Plain:
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,))
    action_space = gymnasium.spaces.Discrete(2)
    max_steps = LIMIT

    def __init__(self, terminates=False):
        self._terminates = terminates

    def reset(self, key):
        return jnp.ones(1), {"time": 0, "key": key}

    def step(self, state, action):
        state = state | {"time": state["time"] + 1}
        return jnp.ones(1), state, 1, self._terminates & (state["time"] == LIMIT), False, {"time": state["time"]}

    def render(self, state):
        return np.full((8, 8, 3), 50 * state["time"], np.uint8)


class Lottery(Plain):
    """It observes a number that its reset drew, and ends at random."""

    max_steps = None

    def reset(self, key):
        return (jax.random.uniform(key, (1,)),) * 2

    def step(self, key, state, action):
        return state, state, state[0], jax.random.uniform(key) < 0.1 + 0.5 * state[0], False, {}


class Paid(Plain):
    def step(self, state, action, params):
        return jnp.ones(1), state, params["wage"] + params["bonus"], False, False, {}


def randomised():
    return Paid(), ParamBatch({"wage": np.float32([1, 2, 3]), "bonus": 10.0}, {"wage": 0, "bonus": None})


def brax(terminates=False, action_repeat=1, auto_reset=False):
    from brax.envs import base
    from brax.envs.wrappers import training

    class Probe(base.Env):
        observation_size, action_size, backend = 1, 1, "none"

        def reset(self, rng):
            return base.State(None, jnp.ones(1), jnp.zeros(()), jnp.zeros(()), {}, {"time": 0})

        def step(self, state, action):
            state.info["time"] += 1
            return state.replace(reward=jnp.ones(()), done=jnp.float32(terminates & (state.info["time"] == LIMIT)))

    env = training.EpisodeWrapper(Probe(), LIMIT, action_repeat)
    return training.AutoResetWrapper(env) if auto_reset else env


def playground(terminates=False, action_repeat=1, length=LIMIT, masses=()):
    import mujoco
    from ml_collections import config_dict
    from mujoco import mjx
    from mujoco_playground import MjxEnv, State

    class Probe(MjxEnv):
        action_size, xml_path = 1, ""
        mj_model = mujoco.MjModel.from_xml_string(
            '<mujoco><worldbody><body><geom size="1" mass="1"/></body></worldbody></mujoco>'
        )
        mjx_model = property(lambda self: self._mjx_model)

        def reset(self, rng):
            obs = {"state": jnp.ones(1), "privileged_state": jnp.ones(2)}
            return State(None, obs, jnp.zeros(()), jnp.zeros(()), {}, {"time": 0})

        def step(self, state, action):
            state.info["time"] += 1
            done = jnp.float32(terminates & (state.info["time"] == LIMIT))
            return state.replace(reward=self.mjx_model.body_mass[1], done=done)

    env = Probe(config_dict.create(ctrl_dt=1, sim_dt=1, episode_length=length, action_repeat=action_repeat))
    env._mjx_model = mjx.put_model(env.mj_model, impl="jax")
    if not masses:
        return env
    # As Playground's randomisers return them.
    axes = jax.tree.map(lambda _: None, env.mjx_model).tree_replace({"body_mass": 0})
    return env, ParamBatch(env.mjx_model.tree_replace({"body_mass": jnp.float32([[0, m] for m in masses])}), axes)


def jumanji(terminates=False):
    from jumanji import Environment, specs, types

    class Probe(Environment):
        observation_spec, action_spec = specs.Array((1,), float), specs.DiscreteArray(2)

        def reset(self, key):
            return 0, types.restart(jnp.ones(1))

        def step(self, state, action):
            end = types.termination if terminates else types.truncation
            return state + 1, jax.lax.cond(state + 1 == LIMIT, end, types.transition, jnp.ones(()), jnp.ones(1))

    return Probe()


def craftax(terminates=False, auto_reset=False):
    from craftax.environment_base import environment_bases as bases
    from craftax.environment_base import spaces
    from flax import struct

    @struct.dataclass
    class Clock:
        timestep: int = 0
        max_timesteps: int = LIMIT

    class Probe(bases.EnvironmentAutoReset if auto_reset else bases.EnvironmentNoAutoReset):
        default_params, static_env_params = Clock(), None

        def reset_env(self, key, params):
            return jnp.ones(1), Clock()

        def step_env(self, key, state, action, params):
            state = Clock(state.timestep + 1)
            return jnp.ones(1), state, 1.0, self.is_terminal(state, params), {"discount": 1}

        def is_terminal(self, state, params):
            return (state.timestep >= params.max_timesteps) | (terminates & (state.timestep == LIMIT))

        def observation_space(self, params):
            return spaces.Box(0, 2, (1,))

        def action_space(self, params):
            return spaces.Discrete(2)

    return Probe()

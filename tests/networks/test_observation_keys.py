"""`net.actor_keys` and `net.critic_keys`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict
from pettingzoo import ParallelEnv

import snugrl
from snugrl.algorithms.build import build_algorithm
from snugrl.algorithms.common import counters as count
from snugrl.runs.export.ports import Ports
from snugrl.runs.export.tracing import TracedPolicy
from tests.datasets import goal_probe
from tests.envs.vector_envs import jax_probe
from tests.errors import raises
from tests.goal_probes import Privileged
from tests.helpers import agent_here, settings_of, train_spec_of

ENV = goal_probe("Privileged")
SENSED = {"sensors": {"angle": np.zeros(2), "mode": 1}}


class Pair(ParallelEnv):
    possible_agents = ("a", "b")

    def observation_space(self, agent):
        return Dict(sensors=Box(-1, 1, (2,)), secret=Box(0, 1, (1,)))

    def action_space(self, agent):
        return Box(-1, 1, (1,))

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return {agent: self.observation_space(agent).sample() for agent in self.agents}, {}

    def step(self, actions):
        return self.reset()[0], *(dict.fromkeys(self.agents, value) for value in (0.0, False, False, {}))


@pytest.mark.parametrize(
    "algo",
    ["ppo", "a2c", "impala", "sac", "tqc", "td3", "ddpg", "td3bc", "offline-iql", "bc", "ippo", "mappo", "masac"],
)
def test_no_action_depends_on_a_key_that_the_actor_does_not_have(algo):
    env = f"{__file__}:Pair" if algo in ("ippo", "mappo", "masac") else ENV
    data = {"data": "any-v0"} if algo in ("td3bc", "offline-iql", "bc") else {}
    spec = train_spec_of(settings_of("ippo" if "Pair" in env else "ppo", env)).spec

    def reads_secret(**net):
        algorithm = build_algorithm(settings_of(algo, env, net={"hidden": [4], **net}, **data), spec, None)

        def act(secret, step):
            weights = algorithm.weights(algorithm.init(jax.random.key(0), spec))
            step = step._replace(obs=step.obs | {"obs.secret": secret})
            counters = jnp.asarray(count.as_words(count.inference_counts(0)))
            return count.act_at(algorithm, weights, algorithm.initial_carry(1), step, counters, greedy=False)[1]

        step = spec.zero_step(1)
        jaxpr = jax.make_jaxpr(act)(step.obs["obs.secret"], step).jaxpr
        return jax.interpreters.partial_eval.dce_jaxpr(jaxpr, [True])[1][0]

    assert reads_secret()
    assert not reads_secret(actor_keys="sensors")


@pytest.mark.slow
@pytest.mark.parametrize(("critic_keys", "spread"), [("auto", 0.8), (["sensors"], 0)])
def test_a_privileged_key_changes_the_value_and_a_policy_acts_without_it(critic_keys, spread):
    net = {"actor_keys": ["sensors.angle", "sensors.mode"], "critic_keys": critic_keys}
    with agent_here("ppo", ENV, steps=4000, net=net, **{"algo.lr": 0.02, "algo.schedule_steps": 4000}) as agent:
        policy = agent.learn().policy
    low, high = (SENSED | {"secret": np.float32([secret])} for secret in (0.1, 0.9))
    assert policy.value(high) - policy.value(low) == pytest.approx(spread, abs=0.15)
    assert policy.act(low) == policy.act(high) == policy.act(SENSED)
    if spread:
        with raises("observation_mismatch", "obs.secret"):
            policy.value(SENSED)
    traced = TracedPolicy(*policy._parts, Ports(policy._spec, None, policy._hidden), greedy=True)
    assert list(traced.inputs) == ["obs.sensors.angle", "obs.sensors.mode"]


def test_the_critics_of_sac_see_their_own_keys():
    state = train_spec_of(settings_of("sac", ENV, net={"actor_keys": "sensors.angle", "critic_keys": "secret"})).state
    assert list(state.weights.actor.torso.encoders) == ["obs.sensors.angle"]
    assert [list(torso.encoders) for torso in state.learning.critics.torsos] == [["obs.secret"]] * 2


@pytest.mark.slow
def test_playgrounds_privileged_state_comes_only_once_the_actors_keys_are_named():
    def observed(**net):
        return list(train_spec_of(settings_of("ppo", jax_probe("playground"), net=net)).spec.obs)

    assert observed() == ["obs.state"]
    assert observed(actor_keys="state", critic_keys="privileged_state") == ["obs.privileged_state", "obs.state"]


@pytest.mark.parametrize(("env", "says"), [(ENV, "has the keys secret, sensors.angle"), ("Pendulum-v1", "is no Dict")])
def test_an_unknown_key_is_refused(env, says):
    with raises("unknown_observation_key", says):
        train_spec_of(settings_of("ppo", env, net={"actor_keys": "sensor"}))


@pytest.mark.parametrize("algo", ["dqn", "dreamer"])
def test_an_algorithm_with_one_network_for_all_refuses_them(algo):
    with pytest.raises(snugrl.InputError, match="FilterObservation"):
        settings_of(algo, Privileged.__name__, net={"actor_keys": "sensors"})

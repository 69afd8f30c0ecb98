"""One update of several policies, on batches that are written by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from snugrl.algorithms.base import Clock
from snugrl.algorithms.policies.pool import PLAYS_CURRENT, PLAYS_RANDOM, OpponentPool
from snugrl.compiling import named_arrays
from snugrl.config.settings import SelfPlaySettings
from snugrl.errors import InputError
from snugrl.training.selfplay.league import most_crowded
from tests.helpers import roles, settings_of, small, team, train_spec_of

KEY, CLOCK = jax.random.key(0), Clock(jnp.float32(500), jnp.uint32(0))
RED, BLUE = [0, 2], [1, 3]
DUEL = roles("host")
SIDES = {"red": {}, "blue": {}}
slow = pytest.mark.slow


def built(algo, policies, env_args=None, env=DUEL, **settings):
    given = small(algo, policies=policies, env_args=env_args or {"size": 2}, **settings)
    return train_spec_of(settings_of(algo, env, **given))


def random_batch(train_spec, seed=0):
    rng = np.random.default_rng(seed)
    batch = jax.tree.map(
        lambda x: (rng.uniform(-1, 1, x.shape) * (x.dtype.kind == "f")).astype(x.dtype), train_spec.batch
    )
    step = batch.rows.step
    step.alive[:] = True
    if step.legal is not None:
        step.legal[:] = train_spec.spec.team.full_masks
    return batch


def changed(before, after):
    before, after = named_arrays(before), named_arrays(after)
    return [name for name in before if not np.array_equal(before[name], after[name])]


@pytest.mark.parametrize(
    "algo", ["ippo", "vdn", *(pytest.param(each, marks=slow) for each in ("iql", "qmix", "pqn", "mappo"))]
)
def test_a_gradient_of_one_policy_never_touches_the_weights_of_another(algo):
    train_spec = built(algo, SIDES)
    state, batch = train_spec.init(np.uint32([0, 0])), random_batch(train_spec)
    update = jax.jit(lambda batch: train_spec.algorithm.update(state, batch, CLOCK, KEY)[0])
    first = update(batch)
    batch.rows.step.reward[..., BLUE] += 5
    batch.rows.action["discrete"][..., BLUE, :] = 1
    second = update(batch)
    assert changed(state["red"].weights, first["red"].weights)
    assert changed(first["blue"].weights, second["blue"].weights)
    assert changed(first["red"], second["red"]) == []


def test_each_policy_has_its_own_spaces_network_and_learning_rate():
    policies = {"red": {"net": {"hidden": [5]}, "algo": {"lr": 0.1}}, "blue": {"algo": {"lr": 0.001}}}
    train_spec = built("ippo", policies)
    state = train_spec.init(np.uint32([0, 0]))
    after = jax.jit(train_spec.algorithm.update)(state, random_batch(train_spec), CLOCK, KEY)[0]
    # The inputs are an agent's own observation and which of the four it is.
    assert state["red"].weights.net.torsos[0].layers[0].weight.shape == (2 + 4, 5)
    assert state["blue"].weights.net.torsos[0].layers[0].weight.shape == (3 + 4, 8)
    assert state["red"].weights.net.policy.logits.bias.shape == (3,)
    assert state["blue"].weights.net.policy.logits.bias.shape == (2,)
    for name, lr in (("red", 0.1), ("blue", 0.001)):  # Adam's first step is its learning rate.
        moved = after[name].weights.net.value.bias - state[name].weights.net.value.bias
        assert abs(moved[0]) == pytest.approx(lr, rel=0.01)


def test_a_view_gives_a_policy_its_agents_masks_and_actions_without_padding():
    train_spec = built("ippo", "auto", {"continuous": True}, env=team("Comers"))
    step, views = train_spec.spec.zero_step(1), {name: each.view for name, each in train_spec.policies.members.items()}
    step.obs["obs.kind1.x"][0, 1], step.obs["obs.kind2"][0, 2], step.legal[0, 1] = 7, 3, [True, False, True, False]
    steady = views["steady"].step(step)
    assert {name: array.tolist() for name, array in steady.obs.items()} == {"obs.x": [[[7]]]}
    assert steady.legal.tolist() == [[[True, False, True, False]]]
    assert steady.state.tolist() == [[0, 0, 7, 0, 0, 0, 1, 0]]
    assert views["late"].step(step).legal is None
    actions = [
        {"discrete": np.int32([[[1]]])},
        {"discrete": np.int32([[[2]]])},
        {"continuous": np.float32([[[-1, 1]]])},
    ]
    (joint,) = train_spec.spec.for_envs(jax.tree.map(np.asarray, train_spec.policies.joint_action(actions, step)))
    assert jax.tree.map(lambda x: np.asarray(x).tolist(), joint) == {"early": 6, "steady": 2, "late": [3, 4]}


def with_constant_q(state, q):
    """Every observation gives these Q-values."""
    net = jax.tree.map(jnp.zeros_like, state.weights.net)
    net = jax.tree.map(lambda x: jnp.float32(q) if x is net.head.output.bias else x, net)
    state = state._replace(weights=state.weights._replace(net=net))
    return state._replace(target=state.target._replace(net=net)) if hasattr(state, "target") else state


@pytest.mark.parametrize(("algo", "half"), [("vdn", 1), ("pqn", 0.5)])
def test_a_sum_spans_the_policies_of_one_team_and_no_other(algo, half):
    policies = {"red_0": {"team": "red"}, "red_1": {"team": "red"}, "blue": {}}
    settings = {"algo.gamma": 0.5} | ({"algo.q_lambda": 0} if algo == "pqn" else {"net.recurrent": "none"})
    train_spec = built(algo, policies, **settings)
    state, batch = train_spec.init(np.uint32([0, 0])), random_batch(train_spec)
    q = {"red_0": [1, 2, 0], "red_1": [3, 0, 8], "blue": [10, 20]}
    state = {name: with_constant_q(state[name], q[name]) for name in q}
    batch.rows.step.reward[:] = [2, -50, 4, -70]
    metrics = jax.jit(train_spec.algorithm.update)(state, batch, CLOCK, KEY)[2]
    # All took action 0. Red: 1 + 3 against 3 + 0.5 x (2 + 8). Blue: 2 x 10 against -60 + 0.5 x 2 x 20.
    assert metrics["loss/red_0"] == metrics["loss/red_1"] == pytest.approx(half * 4**2)
    assert metrics["loss/blue"] == pytest.approx(half * 60**2)


def test_policies_under_one_mixer_must_agree_in_what_shapes_its_target():
    with pytest.raises(InputError, match=r"red and blue learn together.* the same algo.gamma"):
        built("qmix", {"red": {"team": "all"}, "blue": {"team": "all", "algo": {"gamma": 0.5}}})


def test_a_team_reward_includes_a_partner_that_does_not_learn_and_no_rival():
    policies = {"red_0": {"team": "red"}, "red_1": {"team": "red", "acts": "random"}, "blue": {}}
    learner = (train_spec := built("ippo", policies, **{"algo.team_reward": True})).policies
    batch = random_batch(train_spec)
    batch.rows.step.reward[:] = [2, -50, 4, -70]
    assert np.unique(learner._own_batch(learner.members["red_0"], learner.units["red_0"], batch).rows.step.reward) == 3


def pool_of(size=3, **shares):
    settings = SelfPlaySettings(opponents=shares or {"pool": 1}, pool_size=size, snapshot_every=100)
    return OpponentPool(settings, [RED, BLUE], range(4))


def test_the_pool_takes_a_snapshot_when_one_is_due_and_stays_spread_over_the_run():
    pool = pool_of()
    state, snapshot = pool.init({"w": jnp.zeros(())}), jax.jit(pool.snapshot)
    for steps in range(10, 800, 50):
        state = snapshot(state, {"w": jnp.float32(steps)}, jnp.float32(steps))
    kept = [10, 110, 210]
    for steps in range(310, 800, 100):  # As the pool of a turn-based game does.
        kept.append(steps)
        kept.remove(most_crowded(kept))
    assert sorted(state.steps.tolist()) == kept
    assert state.weights["w"][:3].tolist() == state.steps.tolist()


def test_opponents_are_drawn_by_their_shares_and_stay_for_the_episode():
    pool, envs = pool_of(current=0.2, pool=0.5, random=0.3), 20_000
    empty, first = pool.init({"w": jnp.zeros(())}), jnp.ones(envs, bool)
    assert (pool.draw(empty, pool.first_lineup(envs), first, KEY).opponent == PLAYS_CURRENT).mean() == pytest.approx(
        0.7, abs=0.02
    )
    state = empty._replace(steps=empty.steps.at[:2].set(jnp.float32([0, 100])))
    lineup = pool.draw(state, pool.first_lineup(envs), first, KEY)
    shares = [(lineup.opponent == each).mean() for each in (PLAYS_RANDOM, PLAYS_CURRENT, 0, 1, 2)]
    assert shares == pytest.approx([0.3, 0.2, 0.25, 0.25, 0], abs=0.02)
    assert changed(lineup, pool.draw(state, lineup, ~first, jax.random.key(1))) == []
    benched = np.asarray(pool.benched(lineup))
    assert not benched[lineup.opponent == PLAYS_CURRENT].any()
    assert (benched[(lineup.opponent != PLAYS_CURRENT) & (lineup.side == 0)] == [False, True, False, True]).all()


def test_a_past_policy_takes_the_other_side_and_nothing_is_learned_from_its_steps():
    train_spec = built("ippo", SIDES, envs=64, selfplay={"opponents": "pool"})
    learner, state = train_spec.policies, train_spec.init(np.uint32([0, 0]))

    def always(weights, action):
        bias = weights.net.policy.logits.bias
        return jax.tree.map(lambda x: 99.0 * (jnp.arange(len(x)) == action) if x is bias else x, weights)

    past, now = ({name: always(state[name].weights, action) for name in SIDES} for action in (0, 1))
    weights = now | {"selfplay.pool": learner._pool.snapshot(state["selfplay.pool"], past, CLOCK.steps)}
    step = jax.tree.map(lambda x: x[0], random_batch(train_spec).rows.step)._replace(first=np.ones(64, bool))
    _, action, extras = jax.jit(learner.collect)(weights, learner.training_carry(64), step, CLOCK, KEY)
    benched = np.asarray(extras["selfplay.benched"])
    assert {tuple(row) for row in benched.tolist()} == {(False, True, False, True), (True, False, True, False)}
    assert (action["discrete"][..., 0] == ~benched).all()

    update, batch = jax.jit(lambda batch: learner.update(state, batch, CLOCK, KEY)[0]), random_batch(train_spec)
    batch.rows.extras["selfplay.benched"][:] = benched
    first = update(batch)
    batch.rows.step.reward[:, benched] += 5
    batch.rows.step.obs["obs.kind0"][:, benched] += 5
    assert changed(state["red"].weights, first["red"].weights)
    assert changed(first, update(batch)) == []


@pytest.mark.parametrize(
    ("algo", "policies", "selfplay", "problem"),
    [
        ("vdn", "auto", {"opponents": "pool"}, "needs rivals"),
        ("ippo", {"red": {}, "blue": {"acts": "random"}}, {"opponents": "pool"}, "two sides that learn"),
        ("ippo", SIDES, {"opponents": roles("first")}, "Under policies"),
        ("ippo", SIDES, {"sampling": "hardest"}, "for turn-based games"),
    ],
)
def test_self_play_that_a_team_cannot_have_is_refused_by_name(algo, policies, selfplay, problem):
    with pytest.raises(InputError, match=problem):
        built(algo, policies, selfplay=selfplay)

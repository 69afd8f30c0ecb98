"""The example algorithm with one mistake at a time, and mixers and encoders with others."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from examples.own_algorithm import Munchausen
from snugrl import extend


class Careless(Munchausen):
    """It draws from NumPy, keeps its carry, samples when greedy, and ignores masks and how episodes end."""

    def initial_carry(self, batch):
        return jnp.zeros(batch)

    def act(self, weights, carry, step, clock, key, greedy):
        _, action, _ = super().act(weights, (), step._replace(legal=None), clock, key, False)
        return carry + np.random.rand(), {"discrete": action["discrete"] % 3}, {}

    def update(self, state, batch, clock, key):
        step = batch.rows.step._replace(terminal=batch.rows.step.last, last=jnp.zeros_like(batch.rows.step.last))
        return super().update(state, batch._replace(rows=batch.rows._replace(step=step)), clock, key)


class Impatient(Munchausen):
    def update(self, state, batch, clock, key):
        step = batch.rows.step._replace(terminal=batch.rows.step.last)
        return super().update(state, batch._replace(rows=batch.rows._replace(step=step)), clock, key)


class Raises(Munchausen):
    def update(self, state, batch, clock, key):
        return batch.rows.step.obs["obs"] @ jnp.ones(7)  # Raises


class Branches(Munchausen):
    def act(self, weights, carry, step, clock, key, greedy):
        return carry if clock.steps > 5 else None  # Branches


class FlatAction(Munchausen):
    def act(self, weights, carry, step, clock, key, greedy):  # FlatAction
        return carry, {"discrete": weights.values(step).argmax(-1)}, {}


class Computes(Munchausen):
    def weights(self, state):  # Computes
        return jax.tree.map(lambda x: 2 * x, state.net)


class Shrinks(Munchausen):
    def update(self, state, batch, clock, key):  # Shrinks
        return state._replace(target=None), None, {}


class KeepsKey(Munchausen):
    def init(self, key, spec):  # KeepsKey
        return super().init(key, spec)._replace(optimizer=key)


class TakesAName(Munchausen):
    def update(self, state, batch, clock, key):  # TakesAName
        return state, None, {"step": 1.0}


class FewArguments(Munchausen):
    def act(self, weights, step):  # FewArguments
        pass


class NoUpdate(Munchausen):  # NoUpdate
    update = None


class Reinforce:
    """It learns from rollouts, has an Equinox MLP and a Python number in its state, and can play for a team."""

    class Settings(extend.AlgoSettings):
        rollout_steps: int

    def __init__(self, settings, net, spec, envs):
        self.data, self.optimizer = extend.Rollout(settings.rollout_steps), extend.Optimizer(settings)

    def init(self, key, spec):
        mlp = eqx.nn.MLP(spec.obs["obs"].size, spec.actions.mask_size, 4, 1, lambda x: jnp.tanh(x), key=key)
        return {"mlp": mlp, "updates": 0, "optimizer": self.optimizer.init(mlp)}

    def weights(self, state):
        return state["mlp"]

    def act(self, weights, carry, step, clock, key, greedy):
        logits = jnp.vectorize(weights, signature="(n)->(m)")(step.obs["obs"])
        return (
            carry,
            {"discrete": (logits.argmax(-1) if greedy else jax.random.categorical(key, logits))[..., None]},
            {},
        )

    def update(self, state, batch, clock, key):
        def loss(mlp):
            logits = jnp.vectorize(mlp, signature="(n)->(m)")(batch.rows.step.obs["obs"])
            chosen = jnp.take_along_axis(jax.nn.log_softmax(logits), batch.rows.action["discrete"], -1)[:-1, ..., 0]
            return -(chosen * batch.rows.step.reward[1:]).mean()

        mlp, after = self.optimizer.step(state["mlp"], state["optimizer"], eqx.filter_grad(loss)(state["mlp"]), clock)
        return {"mlp": mlp, "updates": state["updates"] + 1, "optimizer": after}, None, {"made": state["updates"]}


class TeamReinforce(Reinforce):
    for_teams = True


class Sum:
    def init(self, key, mix):
        return {}

    def apply(self, parameters, mix):
        return mix.values.sum()


class Unsummed(Sum):
    def apply(self, parameters, mix):  # Unsummed
        return mix.values


class Loops(Sum):
    def apply(self, parameters, mix):  # Loops
        return jax.lax.while_loop(lambda x: x > 1, lambda x: x / 2, mix.values.sum())


class WrongKey(eqx.Module):
    def __init__(self, obs, key):
        pass

    def __call__(self, obs):
        return obs["lidar"]  # WrongKey

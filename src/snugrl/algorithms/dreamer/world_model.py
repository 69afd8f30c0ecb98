"""Dreamer's world model: the RSSM, its predictors, and its loss on replayed sequences."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from snugrl.algorithms.common.returns import masked_mean
from snugrl.algorithms.dreamer.layers import MLP, ImageDecoder, ImageEncoder, LayerNormGRU
from snugrl.algorithms.dreamer.settings import DreamerSettings
from snugrl.compiling import targets_cpu
from snugrl.config.algorithms import NetSettings
from snugrl.envs.spec import Spec
from snugrl.envs.step import Arrays, Step
from snugrl.learners import on_rows
from snugrl.networks.distributions import TwoHot, kl, sample_one_hot, symlog, unimix
from snugrl.networks.encoders import as_floats
from snugrl.networks.torso import Torso

_VECTOR = "vector"
_BETA_DYN, _BETA_REP = 0.5, 0.1


class RSSMState(NamedTuple):
    """The model state: the deterministic h in `memory`, and the one-hot stochastic z in `latent`."""

    memory: Float[Array, "*batch memory"]
    latent: Float[Array, "*batch latent"]

    @property
    def features(self) -> Float[Array, "*batch features"]:
        return jnp.concatenate(self, -1)


def make_two_hot(settings: DreamerSettings) -> TwoHot:
    return TwoHot(settings.bins, settings.two_hot_mean == "symlog")


def action_vector(spec: Spec, action: Arrays) -> Float[Array, "*batch action"]:
    """One-hot choices, then the continuous part clipped as the env gets it, though its gradient passes."""
    parts = [jax.nn.one_hot(action["discrete"][..., index], n) for index, n in enumerate(spec.actions.choices)]
    if (x := action.get("continuous")) is not None:
        parts.append(x / jax.lax.stop_gradient(jnp.maximum(jnp.abs(x), 1)))
    return jnp.concatenate(parts, -1)


def preprocess(spec: Spec, net: NetSettings, obs: Arrays, rank: int) -> Arrays:
    """What is encoded and reconstructed: each image, and all else as one symlog vector. `rank` axes lead."""
    floats = as_floats(spec, obs, images=net.cnn)
    vectors = [x for x in floats.values() if x.ndim == rank + 1]
    images = {name: x for name, x in floats.items() if x.ndim > rank + 1}
    return images | ({_VECTOR: symlog(jnp.concatenate(vectors, -1))} if vectors else {})


def _over_rows(function: Callable[..., Any], *sequences: Any, images: bool) -> Any:
    """Applies a function of a batch to [time, batch]. The activations of all images at once would take gigabytes."""
    if images and targets_cpu():
        return jax.lax.map(jax.checkpoint(lambda row: function(*row), prevent_cse=False), sequences)
    return on_rows(lambda rows: function(*rows), sequences, 2)


class RSSM(eqx.Module):
    """The recurrent state-space model's encoder, sequence model and posterior: all of it that acting needs."""

    encoders: dict[str, MLP | ImageEncoder]
    own_encoder: Torso | None
    before_cell: MLP
    cell: LayerNormGRU
    posterior: MLP
    classes: int = eqx.field(static=True)

    def __init__(self, spec: Spec, net: NetSettings, s: DreamerSettings, shapes: Arrays, key: PRNGKeyArray) -> None:
        keys = iter(jax.random.split(key, len(shapes) + 4))
        self.own_encoder = Torso(spec, net, next(keys)) if net.encoder else None
        self.encoders = {
            name: MLP(x.shape[0], net.hidden, None, next(keys))
            if name == _VECTOR
            else ImageEncoder(x.shape, s.channels, next(keys))
            for name, x in ({} if net.encoder else shapes).items()
        }
        sizes = [net.hidden[-1] if isinstance(e, MLP) else math.prod(e.smallest) for e in self.encoders.values()]
        latent, width, actions = s.latents * s.classes, net.hidden[-1], spec.actions
        self.before_cell = MLP(latent + actions.mask_size + actions.continuous, [width], None, next(keys))
        self.cell = LayerNormGRU(width, s.memory_size, next(keys))
        self.posterior = MLP(s.memory_size + (sum(sizes) or width), [width], latent, next(keys))
        self.classes = s.classes

    def embed(self, spec: Spec, net: NetSettings, obs: Arrays) -> Float[Array, "batch embedding"]:
        if self.own_encoder:
            return self.own_encoder.embed(obs)
        x = preprocess(spec, net, obs, 1)
        return jnp.concatenate([self.encoders[name](x[name]) for name in sorted(x)], -1)

    def sequence_model(self, state: RSSMState, action: Float[Array, "batch action"]) -> Float[Array, "batch memory"]:
        return self.cell(state.memory, self.before_cell(jnp.concatenate([state.latent, action], -1)))

    def latent_probs(self, logits: Float[Array, "*batch latent"]) -> Float[Array, "*batch latents classes"]:
        return unimix(logits.reshape(*logits.shape[:-1], -1, self.classes))

    def observe(
        self, state: RSSMState, action: Array, embedding: Array, first: Bool[Array, " batch"], key: PRNGKeyArray | None
    ) -> tuple[RSSMState, Float[Array, "batch latents classes"]]:
        """The model state after an `action` has led to an observation, and the posterior of its latents."""
        state, action = jax.tree.map(lambda x: jnp.where(first[:, None], 0.0, x), (state, action))
        h = self.sequence_model(state, action)
        probs = self.latent_probs(self.posterior(jnp.concatenate([h, embedding], -1)))
        return RSSMState(h, sample_one_hot(probs, key).reshape(state.latent.shape)), probs


class WorldModel(eqx.Module):
    """The RSSM with its prior, and the predictors of observations, rewards and episode ends."""

    dynamics: RSSM
    prior: MLP
    decoders: dict[str, MLP | ImageDecoder]
    reward: MLP
    going_on: MLP
    """The continue predictor."""
    legal: MLP | None
    """Predicts the action mask, so that only legal actions are imagined."""

    def __init__(self, spec: Spec, net: NetSettings, s: DreamerSettings, key: PRNGKeyArray) -> None:
        zeros = spec.zero_step()
        shapes = jax.eval_shape(lambda obs: preprocess(spec, net, obs, 0), zeros.obs)
        keys, features = iter(jax.random.split(key, len(shapes) + 5)), s.memory_size + s.latents * s.classes
        self.dynamics = RSSM(spec, net, s, shapes, next(keys))
        self.prior = MLP(s.memory_size, net.hidden[-1:], s.latents * s.classes, next(keys))
        self.decoders = {
            name: MLP(features, net.hidden, x.shape[0], next(keys))
            if name == _VECTOR
            else ImageDecoder(features, x.shape, s.channels, next(keys))
            for name, x in shapes.items()
        }
        self.reward = MLP(features, net.hidden, s.bins, next(keys), 0.0)
        self.going_on = MLP(features, net.hidden, 1, next(keys))
        self.legal = None if zeros.legal is None else MLP(features, net.hidden, spec.actions.mask_size, next(keys))

    def imagine(self, state: RSSMState, action: Float[Array, "batch action"], key: PRNGKeyArray) -> RSSMState:
        h = self.dynamics.sequence_model(state, action)
        return RSSMState(h, sample_one_hot(self.dynamics.latent_probs(self.prior(h)), key).reshape(state.latent.shape))

    def loss(
        self, spec: Spec, net: NetSettings, s: DreamerSettings, step: Step, actions: Array, valid: Array, key: Array
    ) -> tuple[Float[Array, "time batch"], RSSMState, Arrays]:
        """L_pred + β_dyn L_dyn + β_rep L_rep for each row (Hafner et al. 2023, "World model learning").

        Gives the model states and metrics too. A sequence starts from a zero state, as an episode does.
        """
        dynamics, images = self.dynamics, set(self.decoders) != {_VECTOR}
        embeddings = _over_rows(lambda obs: dynamics.embed(spec, net, obs), step.obs, images=images)

        def observe(state: RSSMState, inputs: Any) -> tuple[RSSMState, tuple[RSSMState, Array]]:
            state, probs = dynamics.observe(state, *inputs)
            return state, (state, probs)

        def reconstruction_loss(features: Array, obs: Arrays) -> Float[Array, " batch"]:
            errors = (self.decoders[name](features) - x for name, x in preprocess(spec, net, obs, 1).items())
            return sum((error**2).reshape(len(error), -1).sum(-1) for error in errors)  # type: ignore[return-value]

        size, first = step.first.shape[1], step.first.at[0].set(True)
        zeros = RSSMState(jnp.zeros((size, s.memory_size)), jnp.zeros((size, s.latents * s.classes)))
        inputs = jnp.roll(actions, 1, 0), embeddings, first, jax.random.split(key, len(first))
        states, posterior = jax.lax.scan(observe, zeros, inputs)[1]
        features, prior, sg = states.features, dynamics.latent_probs(self.prior(states.memory)), jax.lax.stop_gradient
        dynamics_kl = kl(sg(posterior), prior)
        losses = {
            "obs_loss": _over_rows(reconstruction_loss, features, step.obs, images=images),
            "reward_loss": make_two_hot(s).loss(self.reward(features), step.reward),
            "ending_loss": optax.sigmoid_binary_cross_entropy(self.going_on(features)[..., 0], 1.0 - step.terminal),
        }
        if self.legal:
            mask_loss = optax.sigmoid_binary_cross_entropy(self.legal(features), step.legal.astype(jnp.float32))
            losses["mask_loss"] = jnp.where(step.last, 0.0, mask_loss.sum(-1))
        total = sum(x * (s.obs_weight if name == "obs_loss" else 1) for name, x in losses.items())
        total += _BETA_DYN * jnp.maximum(dynamics_kl, s.free_nats)
        total += _BETA_REP * jnp.maximum(kl(posterior, sg(prior)), s.free_nats)
        return total, states, {name: masked_mean(x, valid) for name, x in (losses | {"kl": dynamics_kl}).items()}

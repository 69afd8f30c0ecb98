"""TransfQMIX (Gallici et al. 2023). The loss is QMIX's, in qmix/qmix.py."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from snugrl.algorithms.base import Batch
from snugrl.algorithms.qmix.qmix import QMIX, Carry, Utilities
from snugrl.algorithms.transfqmix.networks import (
    Cuts,
    RecurrentTransformer,
    TransformerAgent,
    TransformerMixer,
    total_size,
)
from snugrl.algorithms.transfqmix.settings import TransfQMIXSettings
from snugrl.envs.spec import Spec
from snugrl.envs.step import Step
from snugrl.errors import InputError
from snugrl.networks.encoders import plain_encoder, with_net_settings
from snugrl.networks.heads import ActionValueHead
from snugrl.networks.normalizer import Normalizer


class TransfQMIX(QMIX):
    """QMIX whose agents and mixer are recurrent transformers over entities."""

    Settings = TransfQMIXSettings
    settings: TransfQMIXSettings

    def init_network(self, key: PRNGKeyArray, spec: Spec) -> TransformerAgent:
        transformer_key, head_key, _, embedding_key = jax.random.split(key, 4)
        spec, cuts = with_net_settings(self._agents.actor_spec, self.net), dict[str, Cuts]()
        for name, leaf in spec.obs.items():
            size = plain_encoder(leaf, spec).features
            rows = leaf.size // leaf.shape[-1] if leaf.kind == "Box" and leaf.shape else 1
            cuts[name] = ((rows, size // rows),)
        if self.settings.entities:
            cuts["obs.own"] = _checked("entities", self.settings.entities, cuts.get("obs.own", ()), "an observation")
        head = ActionValueHead(self.net.hidden[-1], spec.actions, head_key, dueling=self.settings.dueling)
        return TransformerAgent(spec, cuts, self._transformer(transformer_key), head, embedding_key)

    def init_mixer(self, key: PRNGKeyArray, agents: int) -> TransformerMixer:
        whole, (transformer_key, own_key) = ((1, self._agents.state_size),), jax.random.split(key)
        cuts = _checked("state_entities", self.settings.state_entities or whole, whole, "the global state")
        return TransformerMixer(cuts, self.net.hidden[-1], self._transformer(transformer_key), own_key)

    def initial_carry(self, batch: int) -> Carry:
        return Carry(jnp.zeros((batch * self._agents.count, self.net.hidden[-1])), jnp.zeros(batch, jnp.int32))

    def unroll(self, net: Any, normalizer: Normalizer, batch: Batch) -> tuple[Array, Array]:
        step = batch.rows.step
        hidden = net.hidden_states(
            normalizer, self.initial_carry(step.first.shape[1]).memory, self._agents.per_agent(step)
        )
        return self._agents.unfold((net.head(hidden), jax.lax.stop_gradient(hidden)), 2)  # type: ignore[no-any-return]

    def mix(
        self, mixer: Any, agents: Utilities, state: Float[Array, "rows batch state"], step: Step, key: PRNGKeyArray
    ) -> Float[Array, "rows batch"]:
        assert agents.features is not None
        hidden = jnp.where(step.alive[..., None], agents.features, 0.0)
        return mixer(jnp.where(step.alive, agents.q, 0.0), hidden, state, step.first)  # type: ignore[no-any-return]

    def _transformer(self, key: PRNGKeyArray) -> RecurrentTransformer:
        return RecurrentTransformer(self.net.hidden[-1], self.settings.heads, self.settings.depth, key)


def _checked(name: str, cuts: Cuts, uncut: Cuts, what: str) -> Cuts:
    if total_size(cuts) != total_size(uncut):
        has = f"has {total_size(uncut):,}" if uncut else "is not one array"
        raise InputError(
            f"algo.{name} lists {total_size(cuts):,} values, and {what} {has}. "
            f"Give its entities as [[count,size],...], or algo.{name}=[] to leave it uncut.",
            code="invalid_setting",
        )
    return cuts

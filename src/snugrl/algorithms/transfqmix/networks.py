"""TransfQMIX's networks (Gallici et al. 2023, section 4): a transformer agent and a transformer mixer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from snugrl.envs.spec import Spec
from snugrl.envs.step import Arrays, Step
from snugrl.networks.encoders import plain_encoder
from snugrl.networks.heads import ActionValueHead
from snugrl.networks.layers import Dense, LayerNorm
from snugrl.networks.normalizer import Normalizer

Cuts = tuple[tuple[int, int], ...]
"""How many entities of each kind a vector holds, and the size of one."""
_FEED_FORWARD = 4


class EntityEmbedding(eqx.Module):
    """Makes a token of each entity in a vector. Entities of one kind share their weights, so their order is lost."""

    layers: list[Dense]
    cuts: Cuts = eqx.field(static=True)

    def __init__(self, cuts: Cuts, width: int, key: PRNGKeyArray) -> None:
        keys = jax.random.split(key, (len(cuts), 2))
        layers = (Dense(size, width, own, 1.0) for (_, size), own in zip(cuts, keys[:, 0], strict=True))
        # The bias is all that tells the kinds apart, as the paper's flags do.
        biases = (0.2 * jax.random.normal(own, (width,)) for own in keys[:, 1])
        self.layers = [eqx.tree_at(lambda each: each.bias, *pair) for pair in zip(layers, biases, strict=True)]
        self.cuts = cuts

    def __call__(self, x: Float[Array, "*batch size"]) -> Float[Array, "*batch entities width"]:
        tokens, start = [], 0
        for layer, (count, size) in zip(self.layers, self.cuts, strict=True):
            tokens.append(layer(x[..., start : start + count * size].reshape(*x.shape[:-1], count, size)))
            start += count * size
        return jnp.concatenate(tokens, -2)


class Block(eqx.Module):
    """Multi-head attention and a feed-forward layer, each with a skip connection and layer normalisation.

    Each head is as wide as a token, as in the authors' code. Its key matrix then folds into its query matrix, and its
    value matrix into the output's, so the tokens serve as keys and values just as they are.
    """

    query: Dense
    output: Dense
    feed_forward: tuple[Dense, Dense]
    norms: tuple[LayerNorm, LayerNorm]

    def __init__(self, width: int, heads: int, key: PRNGKeyArray) -> None:
        keys, wide = jax.random.split(key, 4), _FEED_FORWARD * width
        self.query, self.output = Dense(width, heads * width, keys[0]), Dense(heads * width, width, keys[1], 1.0)
        self.feed_forward = Dense(width, wide, keys[2]), Dense(wide, width, keys[3], 1.0)
        self.norms = LayerNorm(width), LayerNorm(width)

    def __call__(
        self, x: Float[Array, "batch queries width"], tokens: Float[Array, "batch tokens width"]
    ) -> Float[Array, "batch queries width"]:
        batch, queries, width = x.shape
        scores = jnp.einsum("bqw,btw->bqt", self.query(x).reshape(batch, -1, width), tokens) / width**0.5
        attended = jnp.einsum("bqt,btw->bqw", jax.nn.softmax(scores), tokens)
        x = self.norms[0](x + self.output(attended.reshape(batch, queries, -1)))
        return self.norms[1](x + self.feed_forward[1](jax.nn.relu(self.feed_forward[0](x))))


class RecurrentTransformer(eqx.Module):
    """A transformer whose first tokens are its memory: their outputs are its inputs at the next step.

    As in the authors' code, every block attends to the input tokens, so only the outputs that are read are computed.
    """

    blocks: list[Block]

    def __init__(self, width: int, heads: int, depth: int, key: PRNGKeyArray) -> None:
        self.blocks = [Block(width, heads, own) for own in jax.random.split(key, depth)]

    def __call__(
        self,
        memory: Float[Array, "batch kept width"],
        tokens: Float[Array, "time batch tokens width"],
        first: Bool[Array, "time batch"],
        read: int = 0,
    ) -> Float[Array, "time batch outputs width"]:
        """The outputs of the memory's tokens, and then of the first `read` others."""

        def one_step(memory: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
            (others, first), kept = inputs, memory.shape[1]
            all_tokens = jnp.concatenate([jnp.where(first[:, None, None], 0.0, memory), others], 1)
            x = all_tokens[:, : kept + read]
            for block in self.blocks:
                x = block(x, all_tokens)
            return x[:, :kept], x

        return jax.lax.scan(one_step, memory, (tokens, first))[1]


class TransformerAgent(eqx.Module):
    """An agent's Q-network: its hidden state attends to the entities that it observes, and gives the Q-values."""

    embeddings: dict[str, EntityEmbedding]
    encoders: Arrays
    transformer: RecurrentTransformer
    head: ActionValueHead

    def __init__(
        self,
        spec: Spec,
        cuts: Mapping[str, Cuts],
        transformer: RecurrentTransformer,
        head: ActionValueHead,
        key: PRNGKeyArray,
    ) -> None:
        width, keys = head.output.weight.shape[0], jax.random.split(key, len(cuts))
        self.embeddings = {name: EntityEmbedding(cuts[name], width, own) for name, own in zip(cuts, keys, strict=True)}
        self.encoders = {name: plain_encoder(spec.obs[name], spec) for name in cuts}
        self.transformer, self.head = transformer, head

    def __call__(
        self, normalizer: Normalizer, hidden: Float[Array, "batch width"], per_agent: Step
    ) -> tuple[Float[Array, "batch width"], Float[Array, "time batch actions"]]:
        """Over rows of [time, batch]: the hidden state after the last, and the Q-values."""
        states = self.hidden_states(normalizer, hidden, per_agent)
        return states[-1], self.head(states)

    def hidden_states(
        self, normalizer: Normalizer, hidden: Float[Array, "batch width"], per_agent: Step
    ) -> Float[Array, "time batch width"]:
        obs = normalizer.observe(per_agent.obs)
        tokens = [embed(self.encoders[name](obs[name])) for name, embed in sorted(self.embeddings.items())]
        return self.transformer(hidden[:, None], jnp.concatenate(tokens, -2), per_agent.first)[:, :, 0]


class TransformerMixer(eqx.Module):
    """QMIX's monotonic network, whose weights a transformer makes from the agents' hidden states and the state."""

    embedding: EntityEmbedding
    transformer: RecurrentTransformer
    bias: Dense

    def __init__(self, cuts: Cuts, width: int, transformer: RecurrentTransformer, key: PRNGKeyArray) -> None:
        embedding_key, bias_key = jax.random.split(key)
        self.embedding, self.transformer = EntityEmbedding(cuts, width, embedding_key), transformer
        self.bias = Dense(width, 1, bias_key, 0.01)

    def __call__(
        self,
        values: Float[Array, "time batch agents"],
        hidden: Float[Array, "time batch agents width"],
        state: Float[Array, "time batch state"],
        first: Bool[Array, "time batch"],
    ) -> Float[Array, "time batch"]:
        (_, batch, agents, width), tokens = hidden.shape, jnp.concatenate([hidden, self.embedding(state)], 2)
        outputs = self.transformer(jnp.zeros((batch, 3, width)), tokens, first, agents)
        b1, w2, b2, w1 = outputs[:, :, 0], outputs[:, :, 1], outputs[:, :, 2], outputs[:, :, 3:]
        layer = jax.nn.elu((values[..., None] * jnp.abs(w1)).sum(2) + b1)
        # A mean where the paper has a sum, so that Q_tot begins at the size of the agents' Q-values.
        return (layer * jnp.abs(w2)).mean(-1) + self.bias(b2)[..., 0]


def total_size(cuts: Sequence[tuple[int, int]]) -> int:
    return sum(count * size for count, size in cuts)

"""Traces a policy's `act` for one example, as a function of named arrays with all dead code removed."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr

from snugrl.algorithms.base import Algorithm, DiscreteAlgorithm
from snugrl.algorithms.common import counters as count
from snugrl.envs.step import Arrays
from snugrl.errors import InputError
from snugrl.networks.matmul import EXPORTING
from snugrl.runs.export.ports import ALIVE, CARRY, CARRY_OUT, NOISE, Port, Ports
from snugrl.runs.export.rewriting import NoiseSource, eval_for_onnx, uses_randomness

_FLOAT = np.dtype(np.float32)


class TracedPolicy:
    """The traced policy, which takes its `inputs` and returns its `outputs` in order.

    The hidden state is one vector, whose first entry says that the episode has begun. So zeros start an episode.
    """

    def __init__(self, algorithm: Algorithm, weights: Any, ports: Ports, *, greedy: bool) -> None:
        self._algorithm, self._weights, self._ports, self._greedy = algorithm, weights, ports, greedy
        self._initial_leaves, self._structure = jax.tree.flatten(algorithm.initial_carry(1))
        inputs = ports.inputs | {CARRY: Port((1 + sum(leaf.size for leaf in self._initial_leaves),), _FLOAT)}
        inputs |= {ALIVE: Port(ports.spec.agent_axes, np.dtype(bool))} if ports.spec.team else {}
        probabilities = ports.probabilities if isinstance(algorithm, DiscreteAlgorithm) else {}
        outputs = ports.outputs | {CARRY_OUT: inputs[CARRY]} | probabilities
        token = EXPORTING.set(True)
        try:
            closed = _trace(lambda *arrays: self._act(dict(zip(inputs, arrays, strict=True)), outputs), inputs)
        finally:
            EXPORTING.reset(token)

        def prune(names: Any) -> tuple[Any, dict[str, bool]]:
            always_kept = [name in ports.inputs for name in inputs]
            jaxpr, used = dce_jaxpr(closed.jaxpr, [name in names for name in outputs], always_kept)
            return jaxpr, dict(zip(inputs, used, strict=True))

        # A noisy network's probabilities are an estimate from hundreds of samples, so they are left out.
        wanted = [*ports.outputs, *(() if uses_randomness(prune(probabilities)[0]) else probabilities)]
        if not greedy:
            closed, inputs = _with_noise_as_input(closed, inputs, [name in (*wanted, CARRY_OUT) for name in outputs])
            outputs = {name: port for name, port in outputs.items() if name in (*wanted, CARRY_OUT)}
        wanted += [CARRY_OUT] if prune(wanted)[1][CARRY] else []
        jaxpr, used = prune(wanted)
        if uses_randomness(jaxpr):
            raise InputError(
                "act draws from its key even when greedy is true, so the policy cannot be exported. "
                "Choose with Python's `if greedy:`, and draw only in the other branch."
                if greedy
                else "act samples in a way that ONNX cannot. Use jax.random's uniform, normal or categorical, "
                "or export the greedy policy after: snugrl resume DIR greedy_policy=true",
                code="not_exportable",
            )
        self.inputs = {name: port for name, port in inputs.items() if used[name]}
        self.outputs = {name: port for name, port in outputs.items() if name in wanted}
        self._jaxpr, self._constants = jaxpr, closed.consts

    def __call__(self, *inputs: Any) -> list[Any]:
        return eval_for_onnx(self._jaxpr, self._constants, inputs)

    def _act(self, inputs: Arrays, outputs: dict[str, Port]) -> list[Any]:
        begun, *parts = jnp.split(inputs[CARRY], np.cumsum([1, *(leaf.size for leaf in self._initial_leaves)])[:-1])
        first, leaves = begun[0] == 0, []
        for part, initial in zip(parts, self._initial_leaves, strict=True):
            leaves.append(jnp.where(first, initial, part.reshape(initial.shape).astype(initial.dtype)))
        step = jax.tree.map(lambda x: jnp.asarray(x)[None], self._ports.step(inputs)._replace(first=first))
        template = self._ports.spec.zero_step().obs
        step = step._replace(obs={name: x.astype(template[name].dtype) for name, x in step.obs.items()})
        algorithm, hidden_state = self._algorithm, jax.tree.unflatten(self._structure, leaves)
        counters = jnp.asarray(count.as_words(count.inference_counts(0)))
        carry, action, _ = count.act_at(algorithm, self._weights, hidden_state, step, counters, greedy=self._greedy)
        results = self._ports.action_outputs(self._ports.for_env({name: x[0] for name, x in action.items()}), jnp)
        flat_state = [leaf.reshape(math.prod(leaf.shape)).astype(jnp.float32) for leaf in jax.tree.leaves(carry)]
        results[CARRY_OUT] = jnp.concatenate([jnp.ones(1), *flat_state])
        if self._ports.probabilities and isinstance(algorithm, DiscreteAlgorithm):
            results |= self._ports.probability_outputs(algorithm.probabilities(self._weights, hidden_state, step)[0])
        return [results[name] for name in outputs]


def _trace(function: Any, inputs: dict[str, Port]) -> Any:
    return jax.make_jaxpr(function)(*(port.shape_dtype() for port in inputs.values()))


def _with_noise_as_input(closed: Any, inputs: dict[str, Port], wanted: list[bool]) -> tuple[Any, dict[str, Port]]:
    """The function of the `wanted` outputs, with its random numbers taken from one more input."""
    jaxpr, counter = dce_jaxpr(closed.jaxpr, wanted, True)[0], NoiseSource()
    _trace(lambda *arrays: eval_for_onnx(jaxpr, closed.consts, arrays, counter), inputs)
    inputs = inputs | {NOISE: Port((counter.used,), _FLOAT)}
    return _trace(
        lambda *arrays: eval_for_onnx(jaxpr, closed.consts, arrays[:-1], NoiseSource(arrays[-1])), inputs
    ), inputs

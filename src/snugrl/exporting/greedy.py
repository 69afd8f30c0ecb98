"""A policy's greedy choice for one example, as a function of named arrays with all that it does not use removed."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, Literal, subjaxprs
from jax.interpreters.partial_eval import dce_jaxpr

from snugrl.algos.algorithm import Algorithm
from snugrl.envs.step import Arrays
from snugrl.errors import InputError
from snugrl.exporting.ports import ALIVE, CARRY, CARRY_OUT, Port, Ports
from snugrl.nets.layers import EXPORTING
from snugrl.runners import counters as count

_CALLS = {"jit": "jaxpr", "pjit": "jaxpr", "closed_call": "call_jaxpr", "checkpoint": "jaxpr", "remat2": "jaxpr"}
_CALLS |= dict.fromkeys(("custom_jvp_call", "custom_vjp_call"), "call_jaxpr")


class Greedy:
    """Its carry is one vector, whose first entry says that the episode has begun. So zeros start one."""

    def __init__(self, algorithm: Algorithm, weights: Any, ports: Ports) -> None:
        self._algorithm, self._weights, self._ports = algorithm, weights, ports
        self._blank, self._structure = jax.tree.flatten(algorithm.initial_carry(1))
        inputs = ports.inputs | {CARRY: Port((1 + sum(leaf.size for leaf in self._blank),), np.dtype(np.float32))}
        inputs |= {ALIVE: Port(ports.spec.agent_axes, np.dtype(bool))} if ports.spec.team else {}
        shapes = [jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(dtype)) for shape, dtype in inputs.values()]
        token = EXPORTING.set(True)
        try:
            closed = jax.make_jaxpr(lambda *arrays: self._choose(dict(zip(inputs, arrays, strict=True))))(*shapes)
        finally:
            EXPORTING.reset(token)
        kept = [name in ports.inputs for name in inputs]
        jaxpr, used = dce_jaxpr(closed.jaxpr, [True] * len(ports.outputs) + [False], kept)
        self.outputs = dict(ports.outputs)
        if used[list(inputs).index(CARRY)]:
            jaxpr, used = dce_jaxpr(closed.jaxpr, [True] * len(closed.out_avals), kept)
            self.outputs[CARRY_OUT] = inputs[CARRY]
        if _draws(jaxpr):
            raise InputError(
                "act draws from its key even when greedy is true, so the policy cannot be exported. "
                "Choose with Python's `if greedy:`, and draw only in the other branch."
            )
        self.inputs = {name: port for (name, port), use in zip(inputs.items(), used, strict=True) if use}
        self._jaxpr, self._constants = jaxpr, closed.consts

    def __call__(self, *inputs: Any) -> list[Any]:
        return _flatly(self._jaxpr, self._constants, inputs)

    def _choose(self, inputs: Arrays) -> list[Any]:
        begun, *parts = jnp.split(inputs[CARRY], np.cumsum([1, *(leaf.size for leaf in self._blank)])[:-1])
        first, leaves = begun[0] == 0, []
        for part, blank in zip(parts, self._blank, strict=True):
            leaves.append(jnp.where(first, blank, part.reshape(blank.shape).astype(blank.dtype)))
        step = jax.tree.map(lambda x: jnp.asarray(x)[None], self._ports.step(inputs)._replace(first=first))
        like = self._ports.spec.zero_step().obs
        step = step._replace(obs={name: x.astype(like[name].dtype) for name, x in step.obs.items()})
        carry, counters = (
            jax.tree.unflatten(self._structure, leaves),
            jnp.asarray(count.as_words(count.playing_counts(0))),
        )
        carry, action, _ = count.act_at(self._algorithm, self._weights, carry, step, counters, greedy=True)
        chosen = self._ports.chosen(self._ports.for_env({name: x[0] for name, x in action.items()}), jnp)
        after = [leaf.reshape(math.prod(leaf.shape)).astype(jnp.float32) for leaf in jax.tree.leaves(carry)]
        return [*chosen.values(), jnp.concatenate([jnp.ones(1), *after])]


def _draws(jaxpr: Jaxpr) -> bool:
    return any(eqn.primitive.name == "random_bits" for eqn in jaxpr.eqns) or any(map(_draws, subjaxprs(jaxpr)))


def _flatly(jaxpr: Any, constants: Any, inputs: Any) -> list[Any]:
    """Evaluates a jaxpr without what jax2onnx or onnxruntime cannot take with a batch of any size.

    Those are nested calls, loops of one turn, padding, dividing integers, and choosing between narrow ones.
    """
    if not isinstance(jaxpr, Jaxpr):
        jaxpr, constants = jaxpr.jaxpr, jaxpr.consts
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *inputs), strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for eqn in jaxpr.eqns:
        name, given = eqn.primitive.name, list(map(read, eqn.invars))
        if name in _CALLS:
            results = _flatly(eqn.params[_CALLS[name]], (), given)
        elif name == "scan" and eqn.params["length"] == 1:
            body = eqn.params["jaxpr"]
            turn = _flatly(body, (), map(jax.lax.reshape, given, (aval.shape for aval in body.in_avals)))
            results = list(map(jax.lax.reshape, turn, (var.aval.shape for var in eqn.outvars)))
        elif name in ("div", "rem") and eqn.outvars[0].aval.dtype.kind in "iu":
            results = [_divided(*given)[name == "rem"]]
        elif name == "pad" and all(min(sides) >= 0 and not gap for *sides, gap in eqn.params["padding_config"]):
            results = [_padded(given[0], given[1], eqn.params["padding_config"])]
        elif name == "select_n" and (dtype := eqn.outvars[0].aval.dtype).itemsize < 4 and dtype.kind in "biu":
            cases = (jax.lax.convert_element_type(case, jnp.int32) for case in given[1:])
            results = [jax.lax.convert_element_type(jax.lax.select_n(given[0], *cases), dtype)]
        else:
            result = eqn.primitive.bind(*given, **eqn.params)
            results = result if eqn.primitive.multiple_results else [result]
        values.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _divided(a: Any, b: Any) -> tuple[Any, Any]:
    """The quotient and the remainder, exact for integers below 2**23."""
    convert = jax.lax.convert_element_type
    quotient = convert(jax.lax.div(convert(a, jnp.float32), convert(b, jnp.float32)), jnp.result_type(a))
    return quotient, jax.lax.sub(a, jax.lax.mul(b, quotient))


def _padded(x: Any, value: Any, config: Any) -> Any:
    for axis, (*sides, _) in enumerate(config):
        before, after = (
            [jax.lax.broadcast(value, (*x.shape[:axis], n, *x.shape[axis + 1 :]))] * bool(n) for n in sides
        )
        x = jax.lax.concatenate([*before, x, *after], axis)
    return x

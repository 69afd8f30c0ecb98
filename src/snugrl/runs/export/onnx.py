"""Converts a policy to ONNX, checks the model against the policy, and only then writes it."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any

import jax
import numpy as np
import onnx

from snugrl.errors import InputError, RunError, SnugError
from snugrl.runs.export.ports import NOISE, Port, Ports
from snugrl.runs.export.tracing import TracedPolicy
from snugrl.runs.export.verification import EPISODES, STEPS, ParityCheck, onnx_session
from snugrl.runs.folder import RunFolder
from snugrl.runs.policy import load_policy
from snugrl.runs.results import ExportResult, TensorInfo
from snugrl.system.files import write_atomically

_BATCH = "batch"


def export(
    path: Path, file: Path, seed: int | None, step: int | str | None, player: Any, name: str | None = None
) -> ExportResult:
    """Exports a policy of the run in `path`. The caller has checked that the run's code is trusted."""
    policy = load_policy(RunFolder(path), seed, step, trust_code=True, name=name)
    spec = policy._spec
    player = next((each for each in (spec.players.agents if spec.players else ()) if str(each) == str(player)), player)
    ports = Ports(spec, policy._seat(player), policy._hidden)
    acting = TracedPolicy(*policy._parts, ports, greedy=policy.greedy)
    parity = ParityCheck(policy, acting, ports, player)
    try:
        converted = _convert(acting)
        parity.require_same_results(converted.SerializeToString())
        model = _with_internal_noise(converted).SerializeToString()
        onnx_session(model)  # It raises if onnxruntime lacks an operation.
    except SnugError:
        raise
    except Exception as error:
        raise RunError(
            f"This policy cannot be made into ONNX, so nothing was written. {type(error).__name__}: {error!s:.600}\n"
            "Replace that operation in your network, or serve the policy with snugrl.load.",
            code="not_exportable",
        ) from error
    try:
        write_atomically(file, [model])
    except OSError as error:
        raise InputError(f"Cannot write {file}: {error.strerror}. Give another file.", code="bad_output_file") from None
    return ExportResult(
        status="finished",
        file=str(file),
        seed=policy.seed,
        step=policy.step,
        checked_steps=EPISODES * STEPS,
        greedy=policy.greedy,
        inputs=_tensor_infos(acting.inputs),
        outputs=_tensor_infos(acting.outputs),
    )


def _tensor_infos(ports: dict[str, Port]) -> dict[str, TensorInfo]:
    public = {name: port for name, port in ports.items() if name != NOISE}
    return {name: {"shape": [_BATCH, *port.shape], "dtype": port.dtype.name} for name, port in public.items()}


def _convert(acting: TracedPolicy) -> onnx.ModelProto:
    from jax2onnx import to_onnx  # It changes some of JAX's functions for good, so the policy has been traced by now.

    logging.getLogger("onnx_ir").setLevel(logging.ERROR)  # It warns of every value whose type it leaves out.
    opset = 21 if NOISE in acting.inputs else 23  # onnxruntime has no RandomUniformLike for a later one.
    shapes = [port.shape_dtype(_BATCH) for port in acting.inputs.values()]
    model: onnx.ModelProto = to_onnx(jax.vmap(acting), shapes, model_name="policy", opset=opset)
    graph, nodes = model.graph, list(model.graph.node)
    # JAX has no 64-bit types here, so casts take the place of its ports, with the env's own dtypes and our names.
    pairs = zip(acting.inputs, graph.input, strict=True)
    before = [_cast(name, inner.name, inner.type.tensor_type.elem_type) for name, inner in pairs]
    pairs = zip(acting.outputs, graph.output, strict=True)
    after = [_cast(inner.name, name, _onnx_type(acting.outputs[name])) for name, inner in pairs]
    for field, ports in ((graph.input, acting.inputs), (graph.output, acting.outputs)):
        del field[:]
        field.extend(
            onnx.helper.make_tensor_value_info(name, _onnx_type(port), [_BATCH, *port.shape])
            for name, port in ports.items()
        )
    del graph.node[:]
    graph.node.extend([*before, *nodes, *after])
    # onnxruntime warns of each constant that nothing reads.
    if not any(attribute.HasField("g") for node in nodes for attribute in node.attribute):
        read = {name for node in graph.node for name in node.input}
        for unread in [each for each in graph.initializer if each.name not in read]:
            graph.initializer.remove(unread)
    return model


def _with_internal_noise(model: onnx.ModelProto) -> onnx.ModelProto:
    """Replaces the noise input, which only the parity check needs, by a random node."""
    graph, node = model.graph, onnx.helper.make_node
    for noise in [each for each in graph.input if each.name == NOISE]:
        size = onnx.numpy_helper.from_array(np.array([noise.type.tensor_type.shape.dim[1].dim_value], np.int64))
        graph.input.remove(noise)
        nodes = [
            node("Shape", [graph.input[0].name], ["noise.batch"], end=1),
            node("Constant", [], ["noise.size"], value=size),
            node("Concat", ["noise.batch", "noise.size"], ["noise.shape"], axis=0),
            node("ConstantOfShape", ["noise.shape"], ["noise.like"]),
            node("RandomUniformLike", ["noise.like"], [NOISE]),
            *graph.node,
        ]
        del graph.node[:]
        graph.node.extend(nodes)
    return model


def _onnx_type(port: Port) -> int:
    return int(onnx.helper.np_dtype_to_tensor_dtype(np.dtype(port.dtype)))


def _cast(source: str, target: str, element: int) -> onnx.NodeProto:
    return onnx.helper.make_node("Cast", [source], [target], to=element)

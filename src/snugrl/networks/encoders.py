"""Observation encoders: one for each leaf of the observation, each giving a vector of features."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, Shaped

from snugrl.config.algorithms import NetSettings
from snugrl.envs.spaces import Leaf, Path
from snugrl.envs.spec import ImageLayout, Spec, image_layout
from snugrl.envs.step import Arrays
from snugrl.envs.visibility import without_leaves
from snugrl.errors import InputError
from snugrl.learners import on_rows
from snugrl.networks.custom import CustomNetwork
from snugrl.networks.layers import Conv, Dense
from snugrl.networks.matmul import for_cpu

# (channels, kernel, stride), by the smallest side that each stack suits: Mnih et al. 2015, then down to MinAtar's.
_CONVOLUTIONS = {36: ((32, 8, 4), (64, 4, 2), (64, 3, 1)), 16: ((16, 4, 2), (32, 3, 1)), 0: ((16, 3, 1),)}
_PROJECTED_FEATURES = 256
_MIN_PICTURE_SIDE = 32
_MAX_CODE_RANGE = 16


def with_net_settings(spec: Spec, net: NetSettings) -> Spec:
    """The Spec with the settings that say how its leaves are scaled."""
    boards = net._normalized and not net.encoder
    return replace(spec, scale_integers=net.scale_integers, normalizer=net.normalizer, normalize_boards=boards)


def pixel_range(leaf: Leaf, spec: Spec) -> tuple[float, float] | None:
    """The range that pixels are scaled from. Other values come as they are, or normalised.

    One range for elements whose bounds differ, or are wider than a pixel's, would make the small ones vanish.
    """
    low, high, image = float(leaf.low.min()), float(leaf.high.max()), image_layout(leaf)
    if spec.scale_integers:
        return (low, high) if (image or leaf.dtype.kind != "f") and 0 < high - low < 2**16 else None
    # A board, such as MiniGrid's, often declares 0 to 255 and holds only small codes.
    small = image and min(leaf.shape[axis] for axis in image.axes) < _MIN_PICTURE_SIDE
    if spec.normalize_boards and small and high - low > _MAX_CODE_RANGE:
        return None
    pixels = image and 0 < high - low <= 255 and leaf.low.max() == low and leaf.high.min() == high
    return (low, high) if pixels else None


def _padded_side(side: int, stack: Sequence[tuple[int, int, int]]) -> int:
    """The smallest side from `side` up that these convolutions read to its end."""
    if not stack:
        return side
    (_, kernel, stride), *rest = stack
    return (_padded_side(math.ceil((side - kernel) / stride) + 1, rest) - 1) * stride + kernel


def _scaled(x: Shaped[Array, "..."], scale: tuple[float, float] | None) -> Float[Array, "..."]:
    x = x.astype(jnp.float32)
    return x if scale is None else (x - scale[0]) / (scale[1] - scale[0])


class VectorEncoder(eqx.Module):
    """Flattens a leaf, and scales it if it holds pixels."""

    rank: int = eqx.field(static=True)
    scale: tuple[float, float] | None = eqx.field(static=True)
    features: int = eqx.field(static=True)

    def __call__(self, x: Shaped[Array, "..."]) -> Float[Array, "*batch features"]:
        return _scaled(x, self.scale).reshape(*x.shape[: x.ndim - self.rank], self.features)


class OneHotEncoder(eqx.Module):
    """Concatenates a one-hot vector for each element of a discrete leaf."""

    leaf: Leaf = eqx.field(static=True)

    @property
    def features(self) -> int:
        return int(self.leaf.options.sum())

    def __call__(self, x: Shaped[Array, "..."]) -> Float[Array, "*batch features"]:
        return on_rows(self._encode, x, x.ndim - len(self.leaf.shape))

    def _encode(self, x: Shaped[Array, "..."]) -> Float[Array, "rows features"]:
        options = self.leaf.options
        element = np.repeat(np.arange(self.leaf.size), options)
        value = np.concatenate([low + np.arange(n) for low, n in zip(self.leaf.low.flat, options, strict=True)])
        hot = x.reshape(-1, self.leaf.size)[:, element] == value.astype(np.int32)[None]
        return hot.astype(jnp.float32)


class ImageEncoder(eqx.Module):
    """A CNN. If the observation has other leaves, a dense layer projects its output."""

    convolutions: list[Conv]
    projection: Dense | None
    shape: tuple[int, ...] = eqx.field(static=True)
    axes: tuple[int, int] = eqx.field(static=True)
    scale: tuple[float, float] | None = eqx.field(static=True)
    features: int = eqx.field(static=True)
    padding: tuple[int, ...] = eqx.field(static=True)
    """The zero padding at the end of each axis."""

    def __init__(self, leaf: Leaf, layout: ImageLayout, spec: Spec, net: NetSettings, key: PRNGKeyArray) -> None:
        self.shape = leaf.shape
        self.axes = layout.axes
        self.scale = pixel_range(leaf, spec)
        only_leaf = len(spec.obs) == 1
        sides = [leaf.shape[axis] for axis in layout.axes]
        channels = leaf.size // math.prod(sides)
        stack = net.convolutions or next(stack for side, stack in _CONVOLUTIONS.items() if min(sides) >= side)
        self.padding = tuple(
            _padded_side(side, stack) - side if net.padding and axis in layout.axes else 0
            for axis, side in enumerate(leaf.shape)
        )
        sides = [leaf.shape[axis] + self.padding[axis] for axis in layout.axes]
        last_key, *keys = jax.random.split(key, len(stack) + 1)
        self.convolutions = []
        for (outputs, kernel, stride), layer_key in zip(stack, keys, strict=True):
            if kernel > min(sides):
                raise InputError(
                    f"net.convolutions: a kernel of {kernel} meets an image that is {sides[0]} x {sides[1]} by then. "
                    "Use smaller kernels or strides, or net.convolutions=auto.",
                    code="kernel_too_large",
                )
            self.convolutions.append(Conv(channels, outputs, kernel, stride, layer_key))
            channels, sides = outputs, [(side - kernel) // stride + 1 for side in sides]
        # Thousands of image features would swamp a short vector concatenated to them.
        self.features = channels * math.prod(sides) if only_leaf else _PROJECTED_FEATURES
        self.projection = None if only_leaf else Dense(channels * math.prod(sides), self.features, last_key)

    def __call__(self, x: Shaped[Array, "..."]) -> Float[Array, "*batch features"]:
        x = on_rows(self._convolve, x, x.ndim - len(self.shape))
        return x if self.projection is None else jax.nn.relu(self.projection(x))

    def _convolve(self, x: Shaped[Array, "..."]) -> Float[Array, "rows features"]:
        scaled, (first, *others) = partial(_scaled, scale=self.scale), self.convolutions
        if any(self.padding):
            x = jnp.pad(x, [(0, zeros) for zeros in (0, *self.padding)])
        planes = x.dtype == jnp.uint8 and self.axes[1] == len(self.shape) - 1
        if planes and first.stride == 4 and for_cpu():
            x = first._on_planes(x.reshape(len(x), -1, *x.shape[-2:]), scaled)
        else:
            x = jnp.moveaxis(x, [axis + 1 for axis in self.axes], [1, 2])
            x = first(scaled(x.reshape(*x.shape[:3], -1)))
        x = jax.nn.relu(x)
        for convolution in others:
            x = jax.nn.relu(convolution(x))
        return x.reshape(len(x), -1)


class LoadedEncoder(NamedTuple):
    """The class that `net.encoder` names."""

    cls: type
    for_teams: bool


class CustomEncoder(eqx.Module):
    """The user's network, which sees an observation nested as the env gives it."""

    net: CustomNetwork
    leaves: tuple[tuple[str, Path, int], ...] = eqx.field(static=True)
    """The name, keys and rank of each."""

    def __init__(self, spec: Spec, net: NetSettings, key: PRNGKeyArray) -> None:
        loaded: LoadedEncoder = net._loaded_encoder
        # An agent's number and the global state lie beside its own observation, and keep the plain encoders.
        root = ("own",) if loaded.for_teams and not spec.team else ()
        self.leaves = tuple(
            (name, path[len(root) :], len(leaf.shape))
            for name, (path, leaf) in spec.paths.items()
            if path[: len(root)] == root
        )
        zeros = {name: jnp.zeros(leaf.shape, leaf.stored_dtype) for name, leaf in spec.obs.items()}
        self.net = CustomNetwork(loaded.cls, net, _nested(self.leaves, zeros), key, 1)

    @property
    def features(self) -> int:
        return self.net.shape[0]

    def __call__(self, obs: Arrays) -> Float[Array, "*batch features"]:
        name, _, rank = self.leaves[0]
        return self.net(_nested(self.leaves, obs), obs[name].shape[: obs[name].ndim - rank])


def _nested(leaves: tuple[tuple[str, Path, int], ...], obs: Arrays) -> Any:
    top: dict[Any, Any] = {}
    for name, path, _ in leaves:
        *parents, last = ("", *path)
        reduce(lambda node, key: node.setdefault(key, {}), parents, top)[last] = obs[name]
    return top[""]


Encoder = VectorEncoder | OneHotEncoder | ImageEncoder | CustomEncoder
CUSTOM = "own"
"""The checkpoint key of the user's encoder, which takes several leaves."""


def build_encoders(spec: Spec, net: NetSettings, key: PRNGKeyArray) -> dict[str, Encoder]:
    spec = without_leaves(with_net_settings(spec, net), net._hidden_leaves)
    custom = CustomEncoder(spec, net, key) if net.encoder else None
    encoders: dict[str, Encoder] = {CUSTOM: custom} if custom else {}
    for index, (name, leaf) in enumerate(sorted(spec.obs.items())):
        if custom and any(name == taken for taken, *_ in custom.leaves):
            continue
        if net.cnn and (layout := image_layout(leaf)):
            encoders[name] = ImageEncoder(leaf, layout, spec, net, jax.random.fold_in(key, index))
        else:
            encoders[name] = plain_encoder(leaf, spec)
    return encoders


def as_floats(spec: Spec, obs: Arrays, *, images: bool = True) -> Arrays:
    """Converts observations to floats, without any parameters.

    Args:
        spec: The env's spaces.
        obs: A batch of observations of any shape, by leaf.
        images: Whether images keep their shape. If false they are flattened.

    Returns:
        Each image as [..., height, width, channels], pixels from 0 to 1, and each other leaf as a vector, one-hot if
        it is discrete.
    """
    floats = {}
    for name, leaf in spec.obs.items():
        x = obs[name]
        if images and (layout := image_layout(leaf)):
            lead = x.ndim - len(leaf.shape)
            x = jnp.moveaxis(x, [lead + axis for axis in layout.axes], [lead, lead + 1])
            floats[name] = _scaled(x.reshape(*x.shape[: lead + 2], -1), pixel_range(leaf, spec))
        else:
            floats[name] = plain_encoder(leaf, spec)(x)
    return floats


def plain_encoder(leaf: Leaf, spec: Spec) -> VectorEncoder | OneHotEncoder:
    """An encoder without parameters."""
    if leaf.kind in ("Discrete", "MultiDiscrete"):
        return OneHotEncoder(leaf)
    return VectorEncoder(len(leaf.shape), pixel_range(leaf, spec), leaf.size)

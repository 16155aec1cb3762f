"""Turning a fault code that compiled code found into an exception."""

import enum
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.typing import ArrayLike

from jaxsample._mesh import shared_mesh

T = TypeVar("T")

BAD_INDEX = np.int32(np.iinfo(np.int32).max)
"""What a bad row gives with `check=False`. Unlike -1, it cannot wrap round to a real item."""


class Fault(enum.IntEnum):
    """What can be wrong with values. Of several, the highest is reported."""

    NONE = 0
    PARTIAL_SUPPORT = enum.auto()
    NOT_DISTINCT = enum.auto()
    TOO_MANY_DISTINCT = enum.auto()
    TOO_FEW = enum.auto()
    ZERO_WEIGHTS = enum.auto()
    MASKED_LOGITS = enum.auto()
    NEGATIVE_WEIGHT = enum.auto()
    INFINITE_WEIGHT = enum.auto()
    INFINITE_LOGIT = enum.auto()
    NAN_WEIGHT = enum.auto()
    NAN_LOGIT = enum.auto()
    MISMATCHED_DATA = enum.auto()
    NO_WINDOW = enum.auto()
    LENGTH_RANGE = enum.auto()
    INDEX_RANGE = enum.auto()
    ACTION_RANGE = enum.auto()
    STATE_RANGE = enum.auto()


_MESSAGES = {
    Fault.PARTIAL_SUPPORT: "exact needs the whole support, but the sample leaves some of it out",
    Fault.NOT_DISTINCT: "these are not distinct values: log_probs and log_rest do not add up to 1",
    Fault.TOO_MANY_DISTINCT: "there are more distinct values than size",
    Fault.TOO_FEW: "too few non-zero weights to draw without replacement",
    Fault.ZERO_WEIGHTS: "weights are all zero",
    Fault.MASKED_LOGITS: "logits are all -inf",
    Fault.NEGATIVE_WEIGHT: "a weight is negative",
    Fault.INFINITE_WEIGHT: "a weight is infinite",
    Fault.INFINITE_LOGIT: "a logit is +inf",
    Fault.NAN_WEIGHT: "a weight is NaN",
    Fault.NAN_LOGIT: "a logit is NaN",
    Fault.MISMATCHED_DATA: "the data, the lengths and the segments do not belong together",
    Fault.NO_WINDOW: "no episode can be drawn: each is empty, too short, or has zero weight",
    Fault.LENGTH_RANGE: "an episode's length is out of range",
    Fault.INDEX_RANGE: "an index is out of range",
    Fault.ACTION_RANGE: "an action is out of range",
    Fault.STATE_RANGE: "a state is out of range",
}


def flag(condition: ArrayLike, fault: Fault, otherwise: ArrayLike = 0) -> Array:
    """Elementwise fault codes."""
    return jnp.where(condition, np.int32(fault), otherwise)


def worst(*faults: Array) -> Array:
    """One scalar code for any number of arrays of codes."""
    # Floats, because XLA's CPU backend reduces integers ten times slower.
    codes = [fault.astype(np.float32).max(initial=0) for fault in faults]
    return jnp.stack(codes).max().astype(np.int32)


def enforce(
    outcome: tuple[T, Array | Fault], check: bool, locate: Callable[[Fault], str] = lambda _: ""
) -> T:
    """Return the result in `(result, fault)`, unless the scalar code `fault` is set.

    `locate` says where the fault lies. It runs on the host, and only after a concrete failure.
    """
    result, fault = outcome
    if not check:
        return result
    if isinstance(fault, jax.core.Tracer):
        return guard(result, fault)
    if code := np.asarray(fault).item():
        raise ValueError(_MESSAGES[Fault(code)] + locate(Fault(code)))
    return result


def first_place(mask: np.ndarray) -> tuple[int, ...]:
    return tuple(int(i) for i in np.unravel_index(np.argmax(mask), mask.shape))


def describe(preposition: str, place: tuple[int, ...]) -> str:
    return f" {preposition} {place[0] if len(place) == 1 else place}" if place else ""


@jax.jit
def guard(result: T, fault: Array) -> T:
    """Make `result` depend on a callback that runs, and raises, only if `fault` is set."""
    zero = _zero_or_raise(fault)

    def depend(leaf: Array) -> Array:
        # Floats are multiplied, so that their gradients depend on the check too.
        if jnp.issubdtype(leaf.dtype, jnp.floating):
            return leaf * (1 + zero).astype(leaf.dtype)
        return leaf + zero.astype(leaf.dtype)

    return jax.tree.map(depend, result)


@jax.custom_batching.custom_vmap
def _zero_or_raise(fault: Array) -> Array:
    # One shard raising alone would leave the others waiting in their next collective.
    if shard_axes := jax.sharding.get_abstract_mesh().manual_axes:
        fault = lax.pmax(fault, shard_axes)
    return lax.cond(fault != 0, _raise_on_every_device, lambda code: code, fault)


# Reduced over the lanes, so that the `cond` stays a real branch.
_zero_or_raise.def_vmap(lambda _size, _batched, faults: (_zero_or_raise(worst(faults)), False))


def _raise_on_every_device(code: Array) -> Array:
    return _call_back(code) if shared_mesh(code) is None else _over_the_mesh.bind(code)


def _call_back_over_the_mesh(code: Array) -> Array:
    """Outside `shard_map`, a callback runs on the first device alone."""
    mesh: Any = shared_mesh(code)
    axes, whole = {*mesh.auto_axes, *mesh.explicit_axes}, jax.sharding.PartitionSpec()
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.shard_map(_call_back, in_specs=whole, out_specs=whole, axis_names=axes)(code)


# Traced when it is lowered, because until then `vmap` may keep some mesh axes from `shard_map`.
_over_the_mesh = Primitive("jaxsample_raise")
_over_the_mesh.def_impl(_call_back_over_the_mesh)
_over_the_mesh.def_abstract_eval(lambda code: code)
mlir.register_lowering(
    _over_the_mesh, mlir.lower_fun(_call_back_over_the_mesh, False), cacheable=False
)


def _call_back(code: Array) -> Array:
    return code + jax.pure_callback(_raise, jax.ShapeDtypeStruct((), np.int32), code)


def _raise(code: Array) -> None:
    raise ValueError(_MESSAGES[Fault(np.asarray(code).item())])

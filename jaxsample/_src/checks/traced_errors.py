"""Raising an error from inside a compiled program.

A traced report becomes a `cond`. If there is a fault, its branch raises on the host.
Otherwise the `cond` gives a zero, which is added to the result so that the compiler cannot remove
the check as dead code.

Throughout, `packed` is a `Report.packed`. `call` holds the static details that the message needs:
the function's name, the shapes, and the wording. It is a JSON string, so that it can be both a
parameter of a primitive and an attribute of a custom call.
"""

import functools
import json
from collections.abc import Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import mlir

from jaxsample._src.backend import device_schedules
from jaxsample._src.backend.compilation import default_promotion
from jaxsample._src.backend.meshes import compiler_mesh
from jaxsample._src.checks.faults import (
    MESSAGES,
    Report,
    advice_for,
    describe_index,
    unravel,
    worst_packed,
)
from jaxsample._src.checks.ffi_error import register_failing_call

T = TypeVar("T")

_NO_LANE = np.int32(np.iinfo(np.int32).max)


@jax.jit(static_argnames=("name", "skips_with"))
@default_promotion()
def raise_at_run_time(result: T, report: Report, name: str, skips_with: str) -> T:
    """Return `result`, made to depend on a check that raises if `report` holds a fault.

    `name` and `skips_with` are as in `enforce`.
    """
    call = {
        "name": name,
        "shapes": report.shapes,
        "preposition": report.preposition,
        "skips_with": skips_with,
    }

    @jax.custom_batching.custom_vmap
    def check_lanes(packed: Array) -> Array:
        return _zero_or_raise(packed, json.dumps(call | {"lanes": packed.shape}, default=str))

    # Under `vmap`, all the lanes share one check. A `cond` for each lane would run both branches,
    # and so would always raise.
    check_lanes.def_vmap(lambda _size, _batched, packed: (check_lanes(packed), False))
    zero = check_lanes(report.packed)

    def depend_on_check(leaf: Array) -> Array:
        # Floats are multiplied, so that their gradients depend on the check too.
        if jnp.issubdtype(leaf.dtype, jnp.floating):
            return leaf * (1 + zero).astype(leaf.dtype)
        return leaf + zero.astype(leaf.dtype)

    return jax.tree.map(depend_on_check, result)


@default_promotion()
def _zero_or_raise(lanes: Array, call: str) -> Array:
    """Return 0 if no lane has a fault. Otherwise raise for the worst, and name its first lane.

    `lanes` holds each lane's packed report. It has one axis for each enclosing `vmap`.
    """
    shard_axes = jax.sharding.get_abstract_mesh().manual_axes
    packed = worst_packed(lanes)
    # All shards must raise together. One alone would leave the others waiting in a collective.
    if shard_axes:
        packed = lax.pmax(packed, shard_axes)

    def fail() -> Array:
        if not lanes.ndim:
            return _raise_p.bind(packed, np.int32(0), call=call)
        numbers = lax.iota(np.int32, lanes.size).reshape(lanes.shape)
        lane = jnp.where(lanes == packed, numbers, _NO_LANE).min(initial=_NO_LANE)
        lane = lax.pmin(lane, shard_axes) if shard_axes else lane
        return _raise_p.bind(packed, lane, call=call)

    return lax.cond(packed != 0, fail, lambda: packed)  # without a fault, `packed` is the 0


def _raise_on_every_device(packed: Array, lane: Array, call: str) -> Array:
    """Raise on each device of the mesh, if there is one.

    That takes a `shard_map`, because outside one a callback runs only on the first device.
    """
    mesh, on_each = compiler_mesh(packed), functools.partial(_raise, call=call)
    if mesh is None:
        return on_each(packed, lane)
    axes, replicated = {*mesh.auto_axes, *mesh.explicit_axes}, jax.sharding.PartitionSpec()
    with jax.sharding.use_abstract_mesh(mesh):
        mapped = jax.shard_map(on_each, in_specs=replicated, out_specs=replicated, axis_names=axes)
        return mapped(packed, lane)


def _raise(packed: Array, lane: Array, call: str) -> Array:
    """Raise on one device. The result is never computed, but it keeps the call in the program."""

    def raise_on_host(numbers: Array) -> None:
        raise ValueError(_traced_message(np.asarray(numbers).tolist(), call))

    def host_callback(numbers: Array) -> Array:
        return jax.pure_callback(raise_on_host, jax.ShapeDtypeStruct((), np.int32), numbers)

    numbers = jnp.stack([packed, lane])
    # A program with a callback runs on its caller's thread, which makes a small one far quicker. So
    # the custom call is used only with JAX 0.10's persistent cache, which skips such programs.
    if jax.__version_info__ >= (0, 11) or not jax.config.values["jax_compilation_cache_dir"]:
        return packed + host_callback(numbers)
    fail = functools.partial(_fail_on_cpu, context=call)
    return packed + device_schedules.CACHEABLE_ERROR.run(
        numbers, failing_custom_call=fail, host_callback=host_callback
    )


def _lower_raise(
    context: mlir.LoweringRuleContext, *operands: ir.Value, call: str
) -> Sequence[ir.Value]:
    if context.module_context.lowering_parameters.for_export:
        raise ValueError(
            f"the check in jaxsample.{json.loads(call)['name']} calls the host, and cannot be "
            "exported: trace the function within `with jaxsample.checks(False):`"
        )
    lower = mlir.lower_fun(_raise_on_every_device, multiple_results=False)
    return lower(context, *operands, call=call)


# Raising is a primitive, so that `_raise_on_every_device` is traced only when the program is
# lowered. Any earlier, an enclosing `vmap` may hold mesh axes that the `shard_map` there needs.
_raise_p = Primitive("jaxsample_raise")
_raise_p.def_impl(_raise_on_every_device)
_raise_p.def_abstract_eval(lambda packed, lane, call: packed)
mlir.register_lowering(_raise_p, _lower_raise, cacheable=False)


def _traced_message(numbers: list[int], call: str) -> str:
    """Return the error's message. `numbers` is the packed report and the flat index of its lane."""
    (packed, lane), details = numbers, json.loads(call)
    fault, location = Report(packed, details["shapes"], details["preposition"]).read()
    lanes = details["lanes"]
    in_lane = describe_index("in vmap lane", unravel(lane, lanes))
    advice = advice_for(fault, details["skips_with"], bool(lanes))
    return f"jaxsample.{details['name']}: {MESSAGES[fault]}{location}{in_lane}{advice}"


_fail_on_cpu = register_failing_call("jaxsample_raise", _traced_message)

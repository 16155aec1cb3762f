"""Raising an error from inside a compiled program."""

import functools
import json
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxsample._src.backend import platforms
from jaxsample._src.backend.compilation import default_promotion
from jaxsample._src.backend.meshes import shared_mesh
from jaxsample._src.checks.faults import MESSAGES, Report, advice_for, describe_place, unravel
from jaxsample._src.checks.ffi_error import register_failing_call

T = TypeVar("T")

_NO_LANE = np.int32(np.iinfo(np.int32).max)


@jax.jit(static_argnames=("name", "skips_with"))
@default_promotion()
def raise_at_run_time(result: T, report: Report, name: str, skips_with: str) -> T:
    """Make `result` depend on a call that runs, and raises, only if there is a fault."""
    call = {
        "name": name,
        "shapes": report.shapes,
        "preposition": report.preposition,
        "skips_with": skips_with,
    }

    @jax.custom_batching.custom_vmap
    def over_lanes(packed: Array) -> Array:
        return _zero_or_raise(packed, json.dumps(call | {"lanes": packed.shape}, default=str))

    # One check for all lanes, so that its `cond` stays a real branch.
    over_lanes.def_vmap(lambda _size, _batched, packed: (over_lanes(packed), False))
    zero = over_lanes(report.packed)

    def depend(leaf: Array) -> Array:
        # Floats are multiplied, so that their gradients depend on the check too.
        if jnp.issubdtype(leaf.dtype, jnp.floating):
            return leaf * (1 + zero).astype(leaf.dtype)
        return leaf + zero.astype(leaf.dtype)

    return jax.tree.map(depend, result)


@default_promotion()
def _zero_or_raise(lanes: Array, call: str) -> Array:
    shard_axes = jax.sharding.get_abstract_mesh().manual_axes
    packed = lax.bitcast_convert_type(lanes, np.float32).max(initial=0)
    packed = lax.bitcast_convert_type(packed, np.int32)
    if shard_axes:  # one shard raising alone would leave the others waiting in a collective
        packed = lax.pmax(packed, shard_axes)

    def fail() -> Array:
        numbers = lax.iota(np.int32, lanes.size).reshape(lanes.shape)
        lane = jnp.where(lanes == packed, numbers, _NO_LANE).min(initial=_NO_LANE)
        lane = lax.pmin(lane, shard_axes) if shard_axes else lane
        return _raise_p.bind(packed, lane, call=call)

    return lax.cond(packed != 0, fail, lambda: packed)


def _raise_on_every_device(packed: Array, lane: Array, call: str) -> Array:
    """Outside `shard_map`, a callback runs on the first device alone."""
    mesh, on_each = shared_mesh(packed), functools.partial(_raise, call=call)
    if mesh is None:
        return on_each(packed, lane)
    axes, whole = {*mesh.auto_axes, *mesh.explicit_axes}, jax.sharding.PartitionSpec()
    with jax.sharding.use_abstract_mesh(mesh):
        mapped = jax.shard_map(on_each, in_specs=whole, out_specs=whole, axis_names=axes)
        return mapped(packed, lane)


def _raise(packed: Array, lane: Array, call: str) -> Array:
    def raise_on_host(found: Array) -> None:
        raise ValueError(_traced_message(np.asarray(found).tolist(), call))

    def call_back(found: Array) -> Array:
        return jax.pure_callback(raise_on_host, jax.ShapeDtypeStruct((), np.int32), found)

    found = jnp.stack([packed, lane])
    # A callback keeps a program on its caller's thread, which makes a small one far quicker. But
    # JAX 0.10 leaves such a program out of the persistent cache.
    if jax.__version_info__ >= (0, 11) or not jax.config.values["jax_compilation_cache_dir"]:
        return packed + call_back(found)
    fail = functools.partial(_fail_on_cpu, context=call)
    return packed + platforms.CACHEABLE_ERROR.run(
        found, failing_custom_call=fail, host_callback=call_back
    )


def _lower_raise(context: mlir.LoweringRuleContext, *operands: Any, call: str) -> Any:
    if context.module_context.lowering_parameters.for_export:
        raise ValueError(
            f"the check in jaxsample.{json.loads(call)['name']} calls the host, and cannot be "
            "exported: trace the function within `with jaxsample.checks(False):`"
        )
    return mlir.lower_fun(_raise_on_every_device, False)(context, *operands, call=call)


# Traced when it is lowered, because until then `vmap` may keep some mesh axes from `shard_map`.
_raise_p = Primitive("jaxsample_raise")
_raise_p.def_impl(_raise_on_every_device)
_raise_p.def_abstract_eval(lambda packed, lane, call: packed)
mlir.register_lowering(_raise_p, _lower_raise, cacheable=False)


def _traced_message(found: list[int], call: str) -> str:
    (packed, lane), details = found, json.loads(call)
    fault, place = Report(packed, details["shapes"], details["preposition"]).read()
    lanes = details["lanes"]
    in_lane = describe_place("in vmap lane", unravel(lane, lanes))
    advice = advice_for(fault, details["skips_with"], bool(lanes))
    return f"jaxsample.{details['name']}: {MESSAGES[fault]}{place}{in_lane}{advice}"


_fail_on_cpu = register_failing_call("jaxsample_raise", _traced_message)

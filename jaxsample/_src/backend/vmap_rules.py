"""Helpers that keep a kernel right and quick under `vmap` and `shard_map`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from jaxsample._src.backend.compilation import default_promotion
from jaxsample._src.backend.export import planned_size
from jaxsample._src.backend.indexing import counters


def map_rows(
    kernel: Callable[..., Any], batch_shape: tuple[int, ...], *rows: Any, out_axis: int = 0
) -> Any:
    """Call `kernel(row_number, *row)` for each row, and put the batch axes at `out_axis`.

    `vmap` keeps the axes apart, where flattening them would make sharded rows travel.
    """
    for _ in batch_shape:
        kernel = jax.vmap(kernel, out_axes=out_axis)
    return kernel(counters(batch_shape), *rows)


@jax.custom_batching.custom_vmap
def in_any_lane(condition: Array) -> Array:
    """Whether a scalar holds in any `vmap` lane, so that a `cond` on it stays a real branch."""
    return condition


in_any_lane.def_vmap(lambda _size, _batched, conditions: (in_any_lane(conditions.any()), False))


def lane_aware(kernel: Callable[..., Any], lanes: int = 1) -> Callable[..., Any]:
    """Call `kernel(lanes, *args)`, where `lanes` counts the `vmap` lanes that share `args[0]`.

    A lane sees only its own small shapes, and would choose a schedule that is wrong for the
    batch. The kernel's values must not depend on `lanes`, and are not differentiable.
    """
    function = jax.custom_batching.custom_vmap(functools.partial(kernel, lanes))

    @function.def_vmap
    @default_promotion()
    def over_more_lanes(size: int, batched: list[Any], *args: Any) -> tuple[Any, Any]:
        in_axes = jax.tree.map(lambda is_batched: 0 if is_batched else None, tuple(batched))

        def mapped(lanes: int, *args: Any) -> Any:
            return jax.vmap(functools.partial(kernel, lanes), in_axes)(*args)

        sharing = lanes if any(jax.tree.leaves(batched[0])) else lanes * planned_size([size])
        result = lane_aware(mapped, sharing)(*args)
        return result, jax.tree.map(lambda _: True, result)

    return function

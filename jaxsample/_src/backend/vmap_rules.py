"""Helpers that keep a kernel correct and quick under `vmap` and `shard_map`."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import Array

from jaxsample._src.backend.compilation import default_promotion
from jaxsample._src.backend.indexing import counters
from jaxsample._src.backend.jax_export import planned_size

T = TypeVar("T")


def map_rows(
    kernel: Callable[..., T], batch_shape: tuple[int, ...], *rows: Any, out_axis: int = 0
) -> T:
    """Call `kernel(row_number, *row)` for each row, and put the results' batch axes at `out_axis`.

    Each of `rows` is a pytree whose leaves start with the axes `batch_shape`, and `row_number` is
    the row's flat index, as a uint32. Each batch axis gets its own `vmap`, because flattening the
    axes into one would move sharded rows between devices.
    """
    for _ in batch_shape:
        kernel = jax.vmap(kernel, out_axes=out_axis)
    return kernel(counters(batch_shape), *rows)


@jax.custom_batching.custom_vmap
def in_any_lane(condition: Array) -> Array:
    """Whether a scalar condition holds in any lane of the enclosing `vmap`s.

    Under `vmap`, a `cond` whose condition differs by lane runs both branches. This result is the
    same in every lane, so a `cond` on it runs only one.
    """
    return condition


in_any_lane.def_vmap(lambda _size, _batched, conditions: (in_any_lane(conditions.any()), False))


def lane_aware(kernel: Callable[..., T], lanes: int = 1) -> Callable[..., T]:
    """Return a function of `*args` that calls `kernel(lanes, *args)`, and counts `vmap`'s lanes.

    Under `vmap`, a kernel sees only the small shapes of one lane, and would choose a schedule that
    is wrong for the whole batch. `lanes` tells it how many lanes share `args[0]`, such as a table:
    it is the product of the sizes of the enclosing `vmap`s that do not map over that argument.

    The kernel's values must not depend on `lanes`. They are not differentiable.
    """
    function = jax.custom_batching.custom_vmap(functools.partial(kernel, lanes))

    @function.def_vmap
    @default_promotion()
    def vmap_rule(size: int, batched: list[Any], *args: Any) -> tuple[T, Any]:
        in_axes = jax.tree.map(lambda is_batched: 0 if is_batched else None, tuple(batched))

        def mapped(lanes: int, *args: Any) -> T:
            return jax.vmap(functools.partial(kernel, lanes), in_axes)(*args)

        is_shared = not any(jax.tree.leaves(batched[0]))
        sharing_lanes = lanes * planned_size([size]) if is_shared else lanes
        # The mapped kernel is wrapped again, so that a further `vmap` outside is counted too.
        result = lane_aware(mapped, sharing_lanes)(*args)
        return result, jax.tree.map(lambda _: True, result)

    return function

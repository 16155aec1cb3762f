"""Finding out how arrays lie on a device mesh, and making loop states that `shard_map` accepts."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AbstractMesh, NamedSharding

from jaxsample._src.types import AnyArray, AxisName

T = TypeVar("T")


def compiler_mesh(*arrays: Any) -> AbstractMesh | None:
    """Return the mesh over which the compiler will spread work on these pytrees of traced arrays.

    The current mesh comes before the arrays' own. A mesh whose axes are all manual does not count,
    because `shard_map` has already divided the work. If there is no other, the result is None.
    """
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(arrays))
    for mesh in jax.sharding.get_abstract_mesh(), *meshes:
        if mesh.auto_axes or mesh.explicit_axes:
            return mesh
    return None


def is_multi_device(*arrays: Any) -> bool:
    """Whether work on these traced arrays may be spread over several devices."""
    mesh = compiler_mesh(*arrays)
    return mesh is not None and mesh.size > 1


def axis_names(axis: AxisName) -> set[str]:
    return set(axis if isinstance(axis, tuple) else [axis])


def is_manual(axis: AxisName) -> bool:
    """Whether the caller is inside a `shard_map` over every mesh axis that `axis` names."""
    return axis_names(axis) <= set(jax.sharding.get_abstract_mesh().manual_axes)


def last_axis_name(array: AnyArray) -> AxisName | None:
    """Return the mesh axis over which the last axis of `array` is sharded, or None.

    A traced array shows only the sharding in its type, which leaves out automatic mesh axes.
    """
    sharding = (
        jax.typeof(array).sharding
        if isinstance(array, jax.core.Tracer)
        else getattr(array, "sharding", None)
    )
    if (
        isinstance(sharding, NamedSharding)
        and len(sharding.spec) == array.ndim
        and sharding.mesh.size > 1
    ):
        return sharding.spec[-1]
    return None


def varying_like(start: Array, *sources: Any) -> Array:
    """Return `start`, typed as varying over every manual mesh axis that the `sources` vary over.

    Under `shard_map`, an array's type says over which mesh axes it varies, and a loop's state must
    keep one type. So the initial state must already vary as everything that the loop reads does.
    Adding a zero that is made from each source changes the type and leaves the value.
    """
    for leaf in jax.tree.leaves(sources):
        start = start + jnp.zeros_like(leaf, start.dtype, shape=())
    return start


def tree_varying_like(state: T, *sources: Any) -> T:
    """Make each leaf of the pytree `state` vary like the other leaves and like `sources`.

    See `varying_like`. Outside `shard_map`, this adds no operations.
    """
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return state
    return jax.tree.map(lambda leaf: varying_like(leaf, state, sources), state)

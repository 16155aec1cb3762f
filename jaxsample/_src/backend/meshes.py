"""Questions about the device mesh, and loop states that `shard_map` accepts."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AbstractMesh, NamedSharding


def shared_mesh(*arrays: Any) -> AbstractMesh | None:
    """The mesh over which the compiler will spread work on these traced arrays, if there is one."""
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(arrays))
    for mesh in jax.sharding.get_abstract_mesh(), *meshes:
        if mesh.auto_axes or mesh.explicit_axes:
            return mesh
    return None


def is_multi_device(*arrays: Any) -> bool:
    """Whether work on these traced arrays may be spread over several devices."""
    mesh = shared_mesh(*arrays)
    return mesh is not None and mesh.size > 1


def axis_names(axis: Any) -> set[Any]:
    return set(axis if isinstance(axis, tuple) else [axis])


def is_manual(axis: Any) -> bool:
    """Whether we are inside a `shard_map` over `axis`, which is one name or a tuple of them."""
    return axis_names(axis) <= set(jax.sharding.get_abstract_mesh().manual_axes)


def last_axis_name(array: Any) -> Any:
    """The mesh axis along which `array` is visibly sharded on its last axis, if it is."""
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
    """A loop's starting value, which under `shard_map` must vary as all that feeds it does."""
    for leaf in jax.tree.leaves(sources):
        start = start + jnp.zeros_like(leaf, start.dtype, shape=())
    return start


def tree_varying_like(state: Any, *sources: Any) -> Any:
    """`varying_like` for a pytree, at no cost outside `shard_map`."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return state
    return jax.tree.map(lambda leaf: varying_like(leaf, state, sources), state)

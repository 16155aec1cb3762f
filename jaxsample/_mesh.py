"""Running under a mesh, whether its axes are automatic, explicit or manual."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec


def shared_mesh(*arrays: Any) -> AbstractMesh | None:
    """The mesh over which the compiler will spread work on these traced arrays, if there is one."""
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(arrays))
    for mesh in jax.sharding.get_abstract_mesh(), *meshes:
        if mesh.auto_axes or mesh.explicit_axes:
            return mesh
    return None


def compiled(*static: str) -> Callable[[Callable[..., Any]], Any]:
    """`jax.jit` for a function of positional arguments, which also accepts explicit sharding.

    There each gather would have to state its sharding. The compiler is left to work those out,
    and results are sharded along the batch axes that they share with the arguments.
    """

    def decorate(function: Callable[..., Any]) -> Any:
        names = list(inspect.signature(function).parameters)

        @functools.wraps(function)
        def core(*args: Any) -> Any:
            arrays = {
                name: arg for name, arg in zip(names, args, strict=True) if name not in static
            }
            mesh = shared_mesh(arrays)
            if mesh is None or not mesh.explicit_axes:
                return function(*args)

            def call(arrays: dict[str, Any]) -> Any:
                return function(
                    *(arrays.get(name, arg) for name, arg in zip(names, args, strict=True))
                )

            with jax.sharding.use_abstract_mesh(mesh):
                whole = jax.sharding.auto_axes(
                    call, axes=mesh.explicit_axes, out_sharding=PartitionSpec()
                )
                types = [jax.typeof(leaf) for leaf in jax.tree.leaves(arrays)]
                specs = jax.tree.map(
                    lambda x: _spec_for(x.shape, types), jax.eval_shape(whole, arrays)
                )
                return jax.sharding.auto_axes(call, axes=mesh.explicit_axes, out_sharding=specs)(
                    arrays
                )

        return jax.jit(core, static_argnames=static)

    return decorate


def _spec_for(shape: tuple[int, ...], arguments: list[Any]) -> PartitionSpec:
    """Shard the longest run of axes that has the shape of a sharded argument's leading ones."""
    for argument in arguments:
        spec = tuple(argument.sharding.spec)
        for count in range(len(spec), 0, -1):
            if not any(spec[:count]):
                break
            for start in 0, len(shape) - count:
                if start >= 0 and shape[start : start + count] == argument.shape[:count]:
                    return PartitionSpec(*[None] * start, *spec[:count])
    return PartitionSpec()


def last_axis_name(array: Any) -> Any:
    """The mesh axis along which `array` is visibly sharded on its last axis, if it is."""
    sharding = (
        jax.typeof(array).sharding
        if isinstance(array, jax.core.Tracer)
        else getattr(array, "sharding", None)
    )
    if isinstance(sharding, NamedSharding) and len(sharding.spec) == array.ndim:
        return sharding.spec[-1]
    return None

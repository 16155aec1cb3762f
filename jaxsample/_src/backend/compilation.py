"""Running under a mesh, whether its axes are automatic, explicit or manual."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.sharding import PartitionSpec

from jaxsample._src.backend.meshes import shared_mesh


@contextlib.contextmanager
def default_promotion() -> Iterator[None]:
    """Our kernels broadcast and mix dtypes as JAX does by default, whatever the caller has set."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def compiled(
    *static: str, batch_last: bool = False, isolates: bool = True
) -> Callable[[Callable[..., Any]], Any]:
    """`jax.jit` for a function of positional arguments, which also accepts explicit sharding.

    There each gather would have to state its sharding. The compiler is left to work those out,
    and the results' batch axes, which come first or last, are sharded as the arguments' are.
    An argument called `key` is spent, and arrives as raw data. With `isolates`, the compiler
    does not rewrite the other arguments' producers to suit the function.
    """

    def decorate(function: Callable[..., Any]) -> Any:
        names = list(inspect.signature(function).parameters)
        receive = _isolate if isolates else lambda array: array

        @functools.wraps(function)
        @default_promotion()
        def core(*args: Any) -> Any:
            given = dict(zip(names, args, strict=True))
            arrays = {
                name: consume_key(value) if name == "key" else jax.tree.map(receive, value)
                for name, value in given.items()
                if name not in static
            }
            mesh = shared_mesh(arrays)
            if mesh is None or not mesh.explicit_axes:
                return function(**given | arrays)

            def run(specs: Any) -> Any:
                automatic = jax.sharding.auto_axes(
                    lambda arrays: function(**given | arrays),
                    axes=mesh.explicit_axes,
                    out_sharding=specs,
                )
                return automatic(arrays)

            types = [jax.typeof(leaf) for leaf in jax.tree.leaves(arrays)]
            with jax.sharding.use_abstract_mesh(mesh):
                results = jax.eval_shape(lambda: run(PartitionSpec()))
                return run(jax.tree.map(lambda x: _spec_for(x.shape, types, batch_last), results))

        return jax.jit(core, static_argnames=static)

    return decorate


def consume_key(key: Any) -> Any:
    """The raw data of one key, which JAX's key-reuse checker then counts as used."""
    if not jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key) or key.ndim:
        return key
    data = jax.random.key_data(key)
    jax.random.split(key, 1)  # seen by the checker, and then removed as dead code
    return data


def _isolate(array: Any) -> Any:
    """Keep XLA from moving our slices into the producer, which would turn a top-k into a sort."""
    return jax.lax.optimization_barrier(array) if jax.typeof(array).ndim else array


def is_tracing() -> bool:
    """Whether a program is being traced, as under `jit` or `scan`, rather than run."""
    return isinstance(jax.lax.iota("int32", 1), jax.core.Tracer)


def _spec_for(shape: tuple[int, ...], arguments: list[Any], batch_last: bool) -> PartitionSpec:
    """Shard the longest run of axes that has the shape of a sharded argument's leading ones."""
    for argument in arguments:
        spec = tuple(argument.sharding.spec)
        for count in range(min(len(spec), len(shape)), 0, -1):
            start = len(shape) - count if batch_last else 0
            if any(spec[:count]) and shape[start : start + count] == argument.shape[:count]:
                return PartitionSpec(*[None] * start, *spec[:count])
    return PartitionSpec()

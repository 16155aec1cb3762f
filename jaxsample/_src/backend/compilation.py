"""The `compiled` decorator, which is the library's `jax.jit`, and other helpers for tracing.

A compiled function has to work inside any program of the user's: under strict promotion settings,
under JAX's key-reuse checker, and on a mesh whose axes are automatic, explicit or manual.
"""

import collections
import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
from jax import Array
from jax.core import ShapedArray
from jax.sharding import PartitionSpec

from jaxsample._src.backend import tuning
from jaxsample._src.backend.meshes import compiler_mesh
from jaxsample._src.types import AnyArray

T = TypeVar("T")

kept_programs: collections.Counter[Any] = collections.Counter()
"""For each `compiled` function, how many traces its cache holds. Each may have a program."""
_counting_lock = threading.Lock()


@contextlib.contextmanager
def default_promotion() -> Iterator[None]:
    """Use JAX's default rules for broadcasting and mixing dtypes, whatever the user has set."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def compiled(
    *static: str, batch_last: bool = False, isolates: bool = True
) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """Return a decorator like `jax.jit`, for a function whose arguments are all given by position.

    The function is traced under `default_promotion`. An argument called `key` goes through
    `consume_key`, so the function receives the key's raw data.

    On a mesh with explicit axes, JAX would require each gather to state the sharding of its result.
    The function is therefore traced with those axes made automatic, which leaves that to the
    compiler. The batch axes of its results are then sharded as those of its arguments are.

    Args:
        *static: The names of the static arguments.
        batch_last: Whether the batch axes are the last axes of the results, rather than the first.
        isolates: Whether to put an optimization barrier on each non-scalar array other than `key`,
            so that XLA does not rewrite the code that produces them to suit this function.
    """

    def decorate(function: Callable[..., T]) -> Callable[..., T]:
        names = list(inspect.signature(function).parameters)
        isolate = _isolate if isolates else lambda array: array

        @functools.wraps(function)
        @default_promotion()
        def core(*args: Any) -> T:
            _count_program(jitted)
            given = dict(zip(names, args, strict=True))
            arrays = {
                name: consume_key(value) if name == "key" else jax.tree.map(isolate, value)
                for name, value in given.items()
                if name not in static
            }
            mesh = compiler_mesh(arrays)
            if mesh is None or not mesh.explicit_axes:
                return function(**(given | arrays))

            def call_with_auto_axes(out_specs: Any) -> T:
                automatic = jax.sharding.auto_axes(
                    lambda arrays: function(**(given | arrays)),
                    axes=mesh.explicit_axes,
                    out_sharding=out_specs,
                )
                return automatic(arrays)

            types = [jax.typeof(leaf) for leaf in jax.tree.leaves(arrays)]
            with jax.sharding.use_abstract_mesh(mesh):
                # The results' shardings depend on their shapes, so find the shapes first.
                results = jax.eval_shape(lambda: call_with_auto_axes(PartitionSpec()))
                specs = jax.tree.map(lambda x: _result_spec(x.shape, types, batch_last), results)
                return call_with_auto_axes(specs)

        jitted = jax.jit(core, static_argnames=static)
        return jitted

    return decorate


def _count_program(jitted: Any) -> None:
    """Note that `jitted` is being traced for new shapes, and forget programs if there are too many.

    JAX would keep thousands, which is enough to crash the process. The function that has the most
    programs loses them, so one whose shapes keep changing does not evict those that are reused.
    """
    with _counting_lock:
        if kept_programs.total() >= tuning.MAX_KEPT_PROGRAMS:
            [(fullest, _)] = kept_programs.most_common(1)
            fullest.clear_cache()
            del kept_programs[fullest]
        kept_programs[jitted] += 1


def consume_key(key: AnyArray) -> AnyArray:
    """Return the raw data of a typed key, and have JAX's key-reuse checker count the key as used.

    A raw key, or an array of several keys, is returned unchanged.
    """
    if not jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key) or key.ndim:
        return key
    data = jax.random.key_data(key)
    jax.random.split(key, 1)  # The checker sees this use, and the compiler removes it.
    return data


def _isolate(array: Array) -> Array:
    """Put an optimization barrier between `array` and the code that produced it.

    Otherwise XLA may move a slice of the array into that code. If the producer is a `lax.top_k`,
    that turns it into a full sort.
    """
    return jax.lax.optimization_barrier(array) if jax.typeof(array).ndim else array


def is_tracing() -> bool:
    """Whether a program is being traced, as under `jit` or `scan`, rather than run."""
    return isinstance(jax.lax.iota("int32", 1), jax.core.Tracer)


def _result_spec(
    shape: tuple[int, ...], arguments: list[ShapedArray], batch_last: bool
) -> PartitionSpec:
    """Return the sharding for a result of this shape, judged from the types of the arguments.

    The result's batch axes are taken to be the longest run of its first axes (or last, with
    `batch_last`) that has the same shape as the leading axes of a sharded argument. They get that
    argument's sharding. The first argument that matches decides. With none, nothing is sharded.
    """
    for argument in arguments:
        spec = tuple(argument.sharding.spec)
        for count in range(min(len(spec), len(shape)), 0, -1):
            start = len(shape) - count if batch_last else 0
            if any(spec[:count]) and shape[start : start + count] == argument.shape[:count]:
                return PartitionSpec(*[None] * start, *spec[:count])
    return PartitionSpec()

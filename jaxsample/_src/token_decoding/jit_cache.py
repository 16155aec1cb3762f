"""Compiling code that calls a user's model, without keeping the model or the code alive.

One shared `jax.jit` would hold every model that it had seen, and its compiled code, until the
process ended. Here each model function gets a `jit` of its own, which is freed along with the
function. Callable pytrees are the exception. They are all arguments of the one function `_call`, so
their code is kept, although their arrays are not.
"""

import inspect
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.tree_util import Partial

Model = Callable[..., Any]

# The keys are (program, id of the function's owner, the function behind a bound method or None).
_jitted_programs: dict[tuple[object, int, object], Callable[..., Any]] = {}


def can_reuse_trace(model: Model) -> bool:
    """Return whether one trace of the model can be cached, and used for later calls.

    It can for a function, and for a callable pytree whose leaves are all arrays. Any other object,
    or a bare bound method, may have changed since it was traced. A `Partial` is such a pytree, and
    JAX treats its function as static. So even a bound method is trusted there, provided that the
    cache can hold a weak reference to its instance.
    """
    if isinstance(model, Partial) and not _supports_weakref(_owner(model.func)):
        return False
    is_function = inspect.isfunction(model) or isinstance(model, jax.stages.Wrapped)
    return is_function or all(isinstance(x, Array | np.ndarray) for x in jax.tree.leaves(model))


def call_compiled(
    program: Callable[..., Any], model: Model, arrays: tuple[Any, ...], settings: tuple[Any, ...]
) -> Any:
    """Return `program(model, *arrays, *settings)`, computed under a cached `jit`.

    `program` is the code that calls the model, such as a search loop. The model must satisfy
    `can_reuse_trace`. `settings` are static, while `arrays` and the model's own arrays are traced.
    """
    function, arguments, keywords = _split_model(model)
    owner = _owner(function)
    cache_key = program, id(owner), getattr(function, "__func__", None)
    if cache_key not in _jitted_programs:
        # A strong reference from the cache would keep the function alive for ever.
        make_ref = weakref.WeakMethod if inspect.ismethod(function) else weakref.ref
        function_ref: Any = make_ref(function)

        def call_program(arguments: Any, keywords: Any, arrays: Any, settings: Any) -> Any:
            return program(Partial(function_ref(), *arguments, **keywords), *arrays, *settings)

        _jitted_programs[cache_key] = jax.jit(call_program, static_argnums=3)
        weakref.finalize(owner, _jitted_programs.pop, cache_key, None)
    return _jitted_programs[cache_key](arguments, keywords, arrays, settings)


def with_own_jit(model: Model) -> Model:
    """Wrap the model in a `jit` of its own, whose code JAX frees along with the function.

    Unlike `call_compiled`, this compiles only the model, and accepts any. If its trace cannot be
    reused, the model is wrapped in a new function, so JAX traces it afresh.
    """
    if not can_reuse_trace(model):
        return jax.jit(lambda *arguments: model(*arguments))
    function, arguments, keywords = _split_model(model)
    return Partial(jax.jit(function), *arguments, **keywords)


def _split_model(model: Model) -> tuple[Model, tuple[Any, ...], dict[str, Any]]:
    """Return the model's function, and the positional and keyword arguments bound to it."""
    if isinstance(model, Partial):
        return model.func, model.args, model.keywords
    is_pytree = not jax.tree_util.all_leaves([model])
    if is_pytree:  # such as an Equinox module
        return _call, (model,), {}
    return model, (), {}


def _call(model: Model, *arguments: Any) -> Any:
    return model(*arguments)


def _owner(function: Model) -> object:
    """Return the object whose lifetime decides whether `function` can be called again.

    For a bound method that is its instance, since Python makes a new method object on each access.
    """
    return function.__self__ if inspect.ismethod(function) else function


def _supports_weakref(value: object) -> bool:
    return type(value).__weakrefoffset__ != 0

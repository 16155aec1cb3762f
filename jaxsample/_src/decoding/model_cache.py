"""Compiling code that calls a user's model, without keeping either for longer than the user does.

One shared `jax.jit` would hold each model that it had seen, with its code, until the process ended.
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

_compiled: dict[tuple[Any, ...], Callable[..., Any]] = {}


def is_pure(model: Model) -> bool:
    """Whether one trace serves every call. An object or a bound method may have changed."""
    if isinstance(model, Partial) and not _can_be_weak(_owner(model.func)):
        return False
    is_function = inspect.isfunction(model) or isinstance(model, jax.stages.Wrapped)
    return is_function or all(isinstance(x, Array | np.ndarray) for x in jax.tree.leaves(model))


def call_compiled(
    program: Callable[..., Any], model: Model, arrays: tuple[Any, ...], settings: tuple[Any, ...]
) -> Any:
    """`program(model, *arrays, *settings)` for a pure model, with static `settings`."""
    function, arguments, keywords = _take_apart(model)
    owner = _owner(function)
    name = program, id(owner), getattr(function, "__func__", None)
    if name not in _compiled:
        weak: Any = (weakref.WeakMethod if inspect.ismethod(function) else weakref.ref)(function)

        def run(arguments: Any, keywords: Any, arrays: Any, settings: Any) -> Any:
            return program(Partial(weak(), *arguments, **keywords), *arrays, *settings)

        _compiled[name] = jax.jit(run, static_argnums=3)
        weakref.finalize(owner, _compiled.pop, name, None)
    return _compiled[name](arguments, keywords, arrays, settings)


def with_own_jit(model: Model) -> Model:
    """The model under a `jit` of its own, whose code JAX frees along with the function."""
    if not is_pure(model):
        return jax.jit(lambda *arguments: model(*arguments))
    function, arguments, keywords = _take_apart(model)
    return Partial(jax.jit(function), *arguments, **keywords)


def _take_apart(model: Model) -> tuple[Model, tuple[Any, ...], dict[str, Any]]:
    """A function, and the arrays to call it with."""
    if isinstance(model, Partial):
        return model.func, model.args, model.keywords
    if jax.tree_util.all_leaves([model]):
        return model, (), {}
    return _call, (model,), {}  # a callable pytree, such as an Equinox module


def _call(model: Model, *arguments: Any) -> Any:
    return model(*arguments)


def _owner(function: Model) -> Any:
    """What must stay alive for the function to be used again."""
    return function.__self__ if inspect.ismethod(function) else function


def _can_be_weak(value: Any) -> bool:
    return type(value).__weakrefoffset__ != 0

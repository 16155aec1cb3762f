"""Turning a fault that compiled code found into an exception."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsample._src.checks.faults import MESSAGES, Fault, Report, advice_for
from jaxsample._src.checks.traced_errors import raise_at_run_time

T = TypeVar("T")
Check = bool | Array
Locate = Callable[[Fault], str]

_enabled = jax.make_user_context(True)


def checks(enabled: bool) -> contextlib.AbstractContextManager[Any]:
    """Within `with checks(False):`, every call in this thread acts as with `check=False`.

    The setting is part of `jit`'s cache key, so a function that was compiled with checks compiles
    again without them, and the other way round. `torch_compat` always checks.

    Examples:
        >>> with js.checks(False):
        ...     js.categorical(jax.random.key(0), weights=[0, 0])
        Array(2147483647, dtype=int32)
    """
    if not isinstance(enabled, bool | np.bool_):
        raise TypeError(f"checks takes True or False, got {enabled!r}")
    return _enabled(bool(enabled))


def enforce(
    name: str,
    outcome: tuple[T, Report],
    check: Check,
    locate: Locate | None = None,
    skips_with: str = "a traced check=",
) -> T:
    """Return the result in `(result, report)` of the public function `name`, or raise its fault.

    `locate` says where a fault lies, more closely than the report does. It runs on the host, and
    only after a concrete failure. `skips_with` is the argument that would skip unused lanes.
    """
    result, report = outcome
    if check is not True and np.shape(check):
        raise TypeError(f"check must be one boolean, got shape {np.shape(check)}")
    is_conditional = isinstance(check, jax.core.Tracer)
    if not (_enabled.value and (is_conditional or check)):
        return result
    if is_conditional:
        report = dataclasses.replace(report, packed=jnp.where(check, report.packed, 0))
    if isinstance(report.packed, jax.core.Tracer):
        return raise_at_run_time(result, report, name, skips_with)
    if np.asarray(report.packed):
        fault, place = report.read()
        advice = advice_for(fault, skips_with, is_in_lane=False)
        raise ValueError(MESSAGES[fault] + (locate(fault) if locate else place) + advice)
    return result


def unless_given(where: Any) -> str:
    """`skips_with` for a function that takes `where`."""
    return "where=" if where is None else ""

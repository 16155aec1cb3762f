"""Turning a fault that compiled code found into an exception.

A compiled function returns a `Report` beside its result, and the public function that called it
hands both to `enforce`. A concrete report raises at once. A traced report becomes a check inside
the user's program, which raises when that program runs.
"""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsample._src.checks.faults import MESSAGES, Fault, Report, advice_for
from jaxsample._src.checks.traced_errors import raise_at_run_time

T = TypeVar("T")

Check = bool | Array
"""The `check=` argument. It may be traced, so that a check applies only in some lanes or steps."""

Locate = Callable[[Fault], str]
"""Finds a fault on the host, and returns the words that follow its message, as " at index 3"."""

_enabled = jax.make_user_context(True)


def checks(enabled: bool) -> contextlib.AbstractContextManager[None]:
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
    """Return the result in `outcome`, or raise an error if its report holds a fault.

    Args:
        name: The public function that the user called, which a traced error names.
        outcome: The result and the report of a compiled function.
        check: The user's `check=` argument.
        locate: Describes where a fault lies, more precisely than the report can. It runs on the
            host, and only after a concrete report has shown a fault.
        skips_with: The argument that the error suggests for skipping rows or lanes that are not in
            use. If it is empty, the error suggests none.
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
        fault, location = report.read()
        advice = advice_for(fault, skips_with, is_in_lane=False)
        raise ValueError(MESSAGES[fault] + (locate(fault) if locate else location) + advice)
    return result


def suggest_where_unless_given(where: object) -> str:
    """Return the `skips_with` that suggests `where=`, unless the user has already passed it."""
    return "where=" if where is None else ""

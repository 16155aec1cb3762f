"""The error for bad values, which handlers written for torch or for jaxsample both catch."""

import contextlib
from collections.abc import Iterator


class SamplingError(ValueError, RuntimeError):
    """The weights cannot be drawn from.

    In this case torch raises `RuntimeError` and jaxsample raises `ValueError`, so this is both.
    """


@contextlib.contextmanager
def as_sampling_errors() -> Iterator[None]:
    """Re-raise any `ValueError` as a `SamplingError` with the same message and traceback."""
    try:
        yield
    except ValueError as error:
        raise SamplingError(*error.args).with_traceback(error.__traceback__) from None

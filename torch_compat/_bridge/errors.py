"""Bad values, raised so that handlers written for torch and for the core both catch them."""

import contextlib
from collections.abc import Iterator


class SamplingError(ValueError, RuntimeError):
    """Weights that cannot be drawn from. torch raises `RuntimeError`, and the core `ValueError`."""


@contextlib.contextmanager
def as_sampling_errors() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise SamplingError(*error.args).with_traceback(error.__traceback__) from None

"""The error for bad values, which handlers written for torch or for jaxsample both catch."""

from types import TracebackType


class SamplingError(ValueError, RuntimeError):
    """The weights cannot be drawn from.

    In this case torch raises `RuntimeError` and jaxsample raises `ValueError`, so this is both.
    """


class as_sampling_errors:
    """A context that re-raises any `ValueError` as a `SamplingError`, with the same traceback.

    It is a class because `contextlib.contextmanager` is slow beside a small draw.
    """

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if isinstance(error, ValueError):
            raise SamplingError(*error.args).with_traceback(trace) from None

"""Samplers that build their `Order` once, in the constructor, and not again for each pass."""

from inspect import signature
from typing import Any

from jaxsample import streams
from jaxsample._interop import require_item_indices, seed_of_stream
from torch_compat._iteration.orders import Order, build_on_host
from torch_compat._samplers.base import Sampler, T


class FixedSampler(Sampler[T]):
    """The base of samplers whose constructor arguments cannot be changed afterwards."""

    _fixed_order: Order

    @property
    def num_samples(self) -> int:
        """The number of items in a whole epoch."""
        return self._fixed_order.length

    def __setattr__(self, name: str, value: Any) -> None:
        """Refuse to assign to a constructor argument's name, which would not change the order.

        A user's subclass is exempt, and so are `generator` and `seed`, which each pass reads.
        """
        is_built_in = type(self).__module__.startswith("torch_compat.")
        is_argument = is_built_in and name[0] != "_" and name in signature(type(self)).parameters
        if is_argument and name not in ("generator", "seed"):
            raise AttributeError(f"a {type(self).__name__} keeps the {name} it was made with")
        super().__setattr__(name, value)

    def _current_order(self) -> Order:
        return self._fixed_order


class StreamSampler(FixedSampler[int]):
    """A sampler over any `js.streams.Stream`, such as one of your own. It uses the stream's seed.

    A saved state must agree with the stream's class, length and seed, and with `name`. Put
    whatever else defines the order into `name`. For `Bucketed`, use `BucketBatchSampler`.
    """

    def __init__(self, stream: streams.Stream, *, name: str = "") -> None:
        require_item_indices(stream)
        self._store_seed_or_generator(generator=None, seed=seed_of_stream(stream))
        self._is_random = type(stream) is not streams.Sequential
        kind = type(stream).__name__
        self._fixed_order = Order(build_on_host(lambda: stream), sampler=kind, name=str(name))

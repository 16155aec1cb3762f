"""The replacement for torch's `WeightedRandomSampler`, with the order of `js.streams.Weighted`."""

from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch.utils import data

from jaxsample._interop import (
    MAX_ITEMS,
    MAX_POOL_ITEMS,
    AnyArray,
    ArrayInput,
    PaddedWeighted,
    read_count,
    read_reals,
)
from torch_compat._bridge.dlpack import to_host
from torch_compat._bridge.errors import as_sampling_errors
from torch_compat._iteration.orders import PLACEHOLDER_SEED, Order, build_on_host
from torch_compat._sampler_state.seeds import SeedLike
from torch_compat._sampler_state.state import Checkpoint
from torch_compat._samplers.base import BuiltInSampler, read_flag, read_length


class WeightedRandomSampler(BuiltInSampler[int], data.WeightedRandomSampler):
    """`num_samples` exact weighted draws an epoch, from up to 2**29 weights of any scale.

    As in torch, `weights` becomes a float64 tensor, which each pass checks and reads again.
    Without replacement, there may be up to 2**31 - 1 weights.

    Examples:
        >>> list(tc.WeightedRandomSampler([0, 1, 0], 3, seed=0))
        [1, 1, 1]
    """

    _fields_that_vary_by_pass = "weights", "size", "length"
    _given_dtype: np.dtype[Any] = np.dtype(np.float64)
    _cached_order: Order | None = None

    def __init__(
        self,
        weights: ArrayInput,
        num_samples: int,
        replacement: bool = True,
        generator: torch.Generator | None = None,
        *,
        seed: SeedLike | None = None,
    ) -> None:
        self._store_seed_or_generator(generator, seed)
        self.num_samples = read_length(num_samples)
        self.replacement = read_flag(replacement, "replacement")
        host_weights = np.asarray(self._read_weights(weights))
        self._given_dtype = host_weights.dtype
        if not isinstance(weights, torch.Tensor):
            weights = torch.from_numpy(np.require(host_weights, np.float64, ["WRITEABLE", "C"]))
        self.weights: Any = weights.double()

    def _read_weights(self, weights: ArrayInput) -> AnyArray:
        values = read_reals(to_host(weights), "weights")
        if values.ndim != 1:
            raise ValueError(f"expected one weight for each item, got shape {values.shape}")
        max_items = MAX_POOL_ITEMS if self.replacement else MAX_ITEMS
        read_count(len(values), "the number of weights", 0, max_items)
        return values

    def _epoch_length(self) -> int:
        return self.num_samples

    def _current_order(self) -> Order:
        """Return the cached order if nothing has changed, and otherwise build a new one."""
        weights, length = np.asarray(self._read_weights(self.weights)), self._epoch_length()
        replace, cached = bool(self.replacement), self._cached_order
        if (
            cached
            and cached.length == length
            and cached.fields["replacement"] == replace
            and np.array_equal(weights, cached.fields["weights"])
        ):
            return cached
        weights = weights.copy()  # The user may edit the tensor in place, which must be noticed.
        with np.errstate(all="ignore"):
            as_given = weights.astype(self._given_dtype, copy=False)
        # Return to the dtype that the user gave, if that changes no value, so that the draws are
        # the same as those of `js.streams.Weighted` for the user's array.
        is_lossless = as_given is weights or np.array_equal(as_given, weights)
        stream_weights = as_given if is_lossless else weights
        with as_sampling_errors():
            stream = build_on_host(
                lambda: PaddedWeighted(
                    PLACEHOLDER_SEED, length, weights=stream_weights, replace=replace
                )
            )
        fields = {"replacement": replace, "size": len(weights), "weights": weights}
        self._cached_order = Order(stream, sampler="WeightedRandomSampler", **fields)
        return self._cached_order

    def _fields_that_may_differ(self, checkpoint: Checkpoint) -> Collection[str]:
        """Let an unseeded pass with replacement resume with weights that have since been edited.

        Its draws are independent, so the remaining ones can simply use the new weights. A seeded
        pass must be reproduced exactly, and one that has made no draws is checked as usual.
        """
        is_independent = self.replacement and not self._is_seeded
        return ["weights"] if is_independent and checkpoint.position.consumed else []

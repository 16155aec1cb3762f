"""The basic streams: sequential, shuffled, uniform and weighted orders."""

import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample._src.algorithms.alias_pool import MAX_POOL_ITEMS, pool_from_weights
from jaxsample._src.algorithms.feistel_shuffle import cycle_seed, cycled_shuffle, shuffle
from jaxsample._src.algorithms.gumbel_top_k import (
    Ranking,
    gumbel_top_k_indices,
    locate_distinct_fault,
    report_distinct_draw,
    require_enough_items,
)
from jaxsample._src.algorithms.tree_descent import build_tree
from jaxsample._src.backend.indexing import MAX_ITEMS, gather_clipped
from jaxsample._src.backend.uint32_ops import as_word
from jaxsample._src.checks.enforce import Check, enforce
from jaxsample._src.checks.faults import Report
from jaxsample._src.inputs.arguments import read_count, read_flag
from jaxsample._src.inputs.weights_and_logits import read_weights
from jaxsample._src.numerics import uint64
from jaxsample._src.numerics.philox import Purpose, random_words, seed_of
from jaxsample._src.numerics.rescaled_weights import Weights
from jaxsample._src.numerics.uint64 import Wide
from jaxsample._src.types import ArrayInput
from jaxsample.streams._base import ORDER_VERSION, Stream

# Up to this many items, an index made from 64 random bits is uniform to a relative error of 1e-6.
MAX_STREAM_ITEMS = 2**44


class _OverRange(Stream):
    """The base of the streams whose indices lie in `range(size)`.

    The size is a pytree child rather than static, so that a different size compiles nothing new.
    """

    static: ClassVar[tuple[str, ...]] = ("_is_wide",)

    def __init__(self, key: Array | int, size: int, length: int | None = None) -> None:
        size = read_count(size, "size", 1, MAX_STREAM_ITEMS)
        super().__init__(key, size if length is None else length)
        self._size = uint64.from_int(size)
        self._is_wide = size > MAX_ITEMS

    def _as_indices(self, indices: Wide) -> Array | Wide:
        """The indices as int32, unless the stream has too many items for that."""
        return indices if self._is_wide else indices.low.astype(np.int32)


class Sequential(_OverRange):
    """`range(size)` in order, for evaluation. `key` seeds only settings and item keys."""

    def __init__(self, size: int, *, key: Array | int = 0) -> None:
        super().__init__(key, size)

    def at(self, prepared: Array, position: Wide) -> Array | Wide:
        return self._as_indices(position)


class Shuffled(_OverRange):
    """A new permutation of `range(size)` in each epoch, in O(1) memory.

    A `length` below `size` cuts the permutation short. A greater one adds further permutations.
    The order is the same in every release, on every device and JAX version.

    Examples:
        >>> js.streams.Shuffled(0, 4).batch(0, 4).indices.sort()
        Array([0, 1, 2, 3], dtype=int32)
    """

    static = ("_is_wide", "_repeats")

    def __init__(self, key: Array | int, size: int, length: int | None = None) -> None:
        super().__init__(key, size, length)
        self._repeats = self.length > uint64.to_int(self._size)

    def at(self, prepared: Array, position: Wide) -> Array | Wide:
        seed = seed_of(prepared)
        if self._repeats:
            return self._as_indices(cycled_shuffle(seed, self._size, position))
        # This equals the first cycle of `cycled_shuffle`, without the cost of its division.
        first_cycle_seed = cycle_seed(seed, uint64.from_word(0))
        return self._as_indices(shuffle(first_cycle_seed, self._size, position))


class Uniform(_OverRange):
    """`length` independent draws from `range(size)` in each epoch; by default `size` of them.

    The draws are the same in every release, on every device and JAX version.
    """

    def at(self, prepared: Array, position: Wide) -> Array | Wide:
        high, low, _, _ = random_words(seed_of(prepared), Purpose.UNIFORM, *position)
        return self._as_indices(uint64.multiply_high(Wide(high, low), self._size))


class Weighted(Stream):
    """`length` weighted draws in each epoch; by default as many as there are weights.

    With replacement, each position costs O(1). Without replacement, each epoch's order costs O(n)
    to prepare, so in a loop call `stream.epoch(e)` once and read the batches from its result.
    """

    static = ("_distinct", "_order_version")
    _unpadded_size: Array | None = None

    def __init__(
        self,
        key: Array | int,
        length: int | None = None,
        *,
        weights: ArrayInput | None = None,
        logits: ArrayInput | None = None,
        replace: bool = True,
        check: Check = True,
    ) -> None:
        replace = read_flag(replace, "replace")
        max_items = MAX_POOL_ITEMS if replace else MAX_ITEMS
        rows = read_weights(weights, logits, keeps_tiny=not replace, max_items=max_items)
        if rows.batch_shape:
            raise ValueError(f"expected one weight for each item, got shape {rows.values.shape}")
        super().__init__(key, rows.size if length is None else length)
        self._order_version = ORDER_VERSION
        # `_distinct` is the number of draws without replacement, or 0 for draws with replacement.
        # `_source` holds the weights in the first case, and their alias pool in the second.
        stored, self._distinct = self._pad(rows, 0 if replace else self.length)
        outcome: tuple[Any, Report]
        if replace:
            outcome = pool_from_weights(stored, self._unpadded_size)
        else:
            require_enough_items(self.length, rows.size)
            # The weights are copied, so that a later write to the caller's array has no effect.
            stored = lax.stop_gradient(jax.tree.map(jnp.array, stored))
            outcome = stored, report_distinct_draw(stored, self.length)
        locate = functools.partial(locate_distinct_fault, rows, self.length)
        self._source: Any = enforce("streams.Weighted", outcome, check, locate)

    def _pad(self, row: Weights, distinct: int) -> tuple[Weights, int]:
        """The weights and the number of distinct draws to store. `PaddedWeighted` pads both."""
        return row, distinct

    def _plan_ranking(self) -> Ranking:
        return Ranking.plan(self._source.size, self._distinct, self._order_version > 1)

    def prepare(self, epoch: Array, key: Array) -> Array:
        """The epoch's key if draws are with replacement, and otherwise the epoch's whole order."""
        if not self._distinct:
            return key
        tree, ranking = build_tree(self._source), self._plan_ranking()
        return gumbel_top_k_indices(seed_of(key), as_word(0), tree, self._distinct, ranking)[0]

    def at(self, prepared: Array, position: Wide) -> Array:
        if self._distinct:
            return gather_clipped(prepared, position.low.astype(np.int32))
        words = random_words(seed_of(prepared), Purpose.ALIAS_POOL, *position)
        return self._source.draw(words, size=self._unpadded_size)

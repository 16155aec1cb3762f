"""Sequential, shuffled, uniform and weighted orders."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample._src.algorithms.alias_pool import MAX_POOL_ITEMS, pool_from_weights
from jaxsample._src.algorithms.feistel_shuffle import cycle_seed, cycled_shuffle, shuffle
from jaxsample._src.algorithms.gumbel_top_k import (
    gumbel_top_k_indices,
    locate_distinct_fault,
    report_distinct_draw,
    require_enough_items,
)
from jaxsample._src.algorithms.tree_descent import build_tree
from jaxsample._src.backend.indexing import MAX_ITEMS, gather_clipped
from jaxsample._src.backend.word_ops import as_word
from jaxsample._src.checks.enforce import Check, enforce
from jaxsample._src.inputs.arguments import read_count, read_flag
from jaxsample._src.inputs.weights import read_weights
from jaxsample._src.numerics import uint64
from jaxsample._src.numerics.philox import Purpose, random_words, seed_of
from jaxsample._src.numerics.uint64 import Wide
from jaxsample.streams._base import ORDER_VERSION, Stream

MAX_STREAM_ITEMS = 2**44  # 64 random bits are uniform to 1e-6 below this


class _OverRange(Stream):
    """A stream over `range(size)`. The size is data, so that another needs no new compilation."""

    static: ClassVar[tuple[str, ...]] = ("_is_wide",)

    def __init__(self, key: Array | int, size: int, length: int | None = None) -> None:
        size = read_count(size, "size", 1, MAX_STREAM_ITEMS)
        super().__init__(key, size if length is None else length)
        self._size = uint64.from_int(size)
        self._is_wide = size > MAX_ITEMS

    def _narrow(self, indices: Wide) -> Array | Wide:
        return indices if self._is_wide else indices.low.astype(np.int32)


class Sequential(_OverRange):
    """`range(size)` in order, for evaluation. `key` seeds only settings and item keys."""

    def __init__(self, size: int, *, key: Array | int = 0) -> None:
        super().__init__(key, size)

    def at(self, prepared: Array, position: Wide) -> Array | Wide:
        return self._narrow(position)


class Shuffled(_OverRange):
    """A new permutation of `range(size)` in each epoch, in O(1) memory.

    A `length` below `size` cuts the permutation short, and one above it chains further ones.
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
            return self._narrow(cycled_shuffle(seed, self._size, position))
        first_lap = cycle_seed(seed, uint64.from_word(0))
        return self._narrow(shuffle(first_lap, self._size, position))


class Uniform(_OverRange):
    """`length` independent draws from `range(size)` in each epoch; by default `size` of them.

    The draws are the same in every release, on every device and JAX version.
    """

    def at(self, prepared: Array, position: Wide) -> Array | Wide:
        high, low, _, _ = random_words(seed_of(prepared), Purpose.UNIFORM, *position)
        return self._narrow(uint64.multiply_high(Wide(high, low), self._size))


class Weighted(Stream):
    """`length` weighted draws in each epoch; by default as many as there are weights.

    With replacement a position costs O(1). Without, an epoch's order costs O(n) to prepare:
    in a loop, take `stream.epoch(e)` once and read the batches from that.
    """

    static = ("_distinct", "_order_version")

    def __init__(
        self,
        key: Array | int,
        length: int | None = None,
        *,
        weights: Any = None,
        logits: Any = None,
        replace: bool = True,
        check: Check = True,
    ) -> None:
        replace = read_flag(replace, "replace")
        most = MAX_POOL_ITEMS if replace else MAX_ITEMS
        rows = read_weights(weights, logits, keeps_tiny=not replace, most=most)
        if rows.batch_shape:
            raise ValueError(f"expected one weight for each item, got shape {rows.values.shape}")
        super().__init__(key, rows.size if length is None else length)
        self._order_version = ORDER_VERSION
        self._distinct = 0 if replace else self.length
        if replace:
            self._source = enforce("streams.Weighted", pool_from_weights(rows), check, rows.locate)
        else:
            require_enough_items(self.length, rows.size)
            # A copy, so that writing to the caller's array changes nothing.
            rows = lax.stop_gradient(jax.tree.map(jnp.array, rows))
            fault = report_distinct_draw(rows, self.length)
            self._source = enforce(
                "streams.Weighted",
                (rows, fault),
                check,
                lambda f: locate_distinct_fault(rows, self.length, f),
            )

    def prepare(self, epoch: Array, key: Array) -> Any:
        if not self._distinct:
            return key
        tree = build_tree(self._source)
        seed, shuffles_ties = seed_of(key), self._order_version > 1
        return gumbel_top_k_indices(seed, as_word(0), tree, self._distinct, shuffles_ties)[0]

    def at(self, prepared: Array, position: Wide) -> Array:
        if self._distinct:
            return gather_clipped(prepared, position.low.astype(np.int32))
        return self._source.draw(random_words(seed_of(prepared), Purpose.ALIAS_POOL, *position))

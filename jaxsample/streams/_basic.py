"""Sequential, shuffled, uniform and weighted orders."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample import _bits, _race, _shuffle, _tree, _urn, _wide
from jaxsample._bits import Purpose
from jaxsample._checks import Check, enforce
from jaxsample._inputs import MAX_ITEMS, pick, read_count, read_flag
from jaxsample._reading import read_weights
from jaxsample._wide import Wide
from jaxsample.streams._base import ORDER_VERSION, Stream

MAX_SIZE = 2**44  # 64 random bits are uniform to 1e-6 below this


class _OverRange(Stream):
    """A stream over `range(size)`. The size is data, so that another needs no new compilation."""

    static: ClassVar[tuple[str, ...]] = ("_is_wide",)

    def __init__(self, key: Array | int, size: int, length: int | None = None) -> None:
        size = read_count(size, "size", 1, MAX_SIZE)
        super().__init__(key, size if length is None else length)
        self._size = _wide.from_int(size)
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
        self._repeats = self.length > _wide.to_int(self._size)

    def at(self, prepared: Array, position: Wide) -> Array | Wide:
        seed = _bits.seed_of(prepared)
        if self._repeats:
            return self._narrow(_shuffle.shuffle_again_and_again(seed, self._size, position))
        first_lap = _shuffle.lap_seed(seed, _wide.widen(0))
        return self._narrow(_shuffle.shuffle(first_lap, self._size, position))


class Uniform(_OverRange):
    """`length` independent draws from `range(size)` in each epoch; by default `size` of them.

    The draws are the same in every release, on every device and JAX version.
    """

    def at(self, prepared: Array, position: Wide) -> Array | Wide:
        high, low, _, _ = _bits.words(_bits.seed_of(prepared), Purpose.UNIFORM, *position)
        return self._narrow(_wide.upper_product(Wide(high, low), self._size))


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
        most = _urn.MAX_SIZE if replace else MAX_ITEMS
        rows = read_weights(weights, logits, deep=not replace, most=most)
        if rows.batch_shape:
            raise ValueError(f"expected one weight for each item, got shape {rows.values.shape}")
        super().__init__(key, rows.size if length is None else length)
        self._order_version = ORDER_VERSION
        self._distinct = 0 if replace else self.length
        if replace:
            self._source = enforce("streams.Weighted", _urn.from_weights(rows), check, rows.locate)
        else:
            _race.require_room(self.length, rows.size)
            # A copy, so that writing to the caller's array changes nothing.
            rows = lax.stop_gradient(jax.tree.map(jnp.array, rows))
            fault = _race.fault_of(rows, self.length)
            self._source = enforce(
                "streams.Weighted",
                (rows, fault),
                check,
                lambda f: _race.locate(rows, self.length, f),
            )

    def prepare(self, epoch: Array, key: Array) -> Any:
        if not self._distinct:
            return key
        tree = _tree.build(self._source)
        seed, shuffles_ties = _bits.seed_of(key), self._order_version > 1
        return _race.first(seed, _bits.as_word(0), tree, self._distinct, shuffles_ties)[0]

    def at(self, prepared: Array, position: Wide) -> Array:
        if self._distinct:
            return pick(prepared, position.low.astype(np.int32))
        return self._source.draw(_bits.words(_bits.seed_of(prepared), Purpose.URN, *position))

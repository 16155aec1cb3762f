"""Streams that balance the classes of one dataset.

Both streams store the items sorted by class, and read each class in one shuffle after another. One
run through a shuffle is a cycle. `Balanced` is a `Mixture` whose sources are the classes.
`BalancedBatches` reads cycles of the classes in groups of `classes_per_batch`, and then for each
chosen class reads its next group of `per_class` items.

A cycle is a permutation, so it holds every class, or every item of a class, exactly once. A group
can span two cycles, and independent shuffles could then put an item into it twice. Such cycles
therefore share a shuffle, and read it in a way that keeps the group's items distinct.

Construction sorts the n labels on the host, and stores O(n) integers. After that, the cost of an
index does not depend on its position: it takes a few evaluations of a shuffle, and in `Balanced`
the descent of a `Mixture`.
"""

import collections
import functools
import itertools
import math
from collections.abc import Collection, Hashable, Mapping, Set
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsample._src.algorithms.feistel_shuffle import cycle_seed, shuffle
from jaxsample._src.backend.indexing import MAX_ITEMS, gather_clipped
from jaxsample._src.backend.uint32_ops import as_word
from jaxsample._src.inputs.arguments import read_count
from jaxsample._src.numerics import uint64
from jaxsample._src.numerics.philox import Purpose, Seed, derive_seed
from jaxsample._src.numerics.uint64 import Wide
from jaxsample._src.types import ArrayInput
from jaxsample.streams._base import ORDER_VERSION, Stream
from jaxsample.streams._mixture import Mixture


class Balanced(Stream):
    """Items of each class, in proportion to `count ** (1 / temperature)` for a class of `count`.

    The proportions hold as closely as in a `Mixture`. No item repeats until all the items of its
    class have been seen, even from one epoch to the next.

    Args:
        key: A PRNG key, or any Python integer.
        labels: A concrete, hashable label for each item.
        length: Positions in an epoch; by default, the number of items.
        temperature: 1 keeps the natural frequencies, and the default makes them equal.
    """

    def __init__(
        self,
        key: Array | int,
        labels: Collection[Hashable] | ArrayInput,
        length: int | None = None,
        *,
        temperature: float = math.inf,
    ) -> None:
        if not temperature >= 1:
            raise ValueError(
                f"temperature must be from 1 (natural) to inf (equal), got {temperature}"
            )
        self._members, counts = group_by_class(number_classes(labels))
        unused_seed = 0  # `at` substitutes this stream's seed, so that reseeding replaces only one
        self._mixture = Mixture(unused_seed, counts, counts ** (1 / temperature), length)
        super().__init__(key, self._mixture.length)

    def prepare(self, epoch: Array, key: Array) -> Wide:
        return self._mixture.prepare(epoch, key)

    def at(self, prepared: Wide, position: Wide) -> Array:
        # The mixture's indices are places in `_members`, and are never `Wide`.
        places: Any = self._mixture._with(_seed=self._seed).at(prepared, position)
        return gather_clipped(jnp.asarray(self._members), places)


class BalancedBatches(Stream):
    """Batches of `per_class` items from each of `classes_per_batch` different classes.

    Each position of this stream is a whole batch, so ranks get whole batches. The indices of
    `batch(step, 1)` have the shape `[1, classes_per_batch * per_class]`, with the items of a class
    side by side. All classes come up equally often. No item repeats until all the items of its
    class have been seen, and a batch has an item twice only if its class has fewer than
    `per_class` items.

    Args:
        key: A PRNG key, or any Python integer.
        labels: A concrete, hashable label for each item.
        classes_per_batch: How many different classes a batch has.
        per_class: How many items it has of each.
        length: Batches in an epoch; by default, enough to hold as many items as the dataset.
    """

    static = ("_shape", "_order_version")

    def __init__(
        self,
        key: Array | int,
        labels: Collection[Hashable] | ArrayInput,
        classes_per_batch: int,
        per_class: int,
        length: int | None = None,
    ) -> None:
        self._members, counts = group_by_class(number_classes(labels))
        classes = read_count(classes_per_batch, "classes_per_batch", 1, len(counts))
        self._shape = classes, read_count(per_class, "per_class", 1, MAX_ITEMS // classes)
        self._order_version = ORDER_VERSION
        self._counts = counts.astype(np.uint32)
        self._starts = (counts.cumsum() - counts).astype(np.int32)
        super().__init__(
            key, -(-len(self._members) // math.prod(self._shape)) if length is None else length
        )

    def prepare(self, epoch: Array, key: Array) -> Wide:
        """The number of batches in all earlier epochs, from which this epoch continues."""
        return uint64.multiply_by_word(self._length, epoch)

    def at(self, prepared: Wide, position: Wide) -> Array:
        classes, per_class = self._shape
        class_count = len(self._counts)
        slots = uint64.expand_range(uint64.add(prepared, position), classes)
        read_cycles = functools.partial(_read_cycles, self._seed, regroups=self._order_version > 1)
        # A class comes up once a cycle, so the cycle's number is how often it came up before. Each
        # class tags its shuffles with its number, which leaves the tag `class_count` free.
        visits, chosen = read_cycles(as_word(class_count), slots, classes, class_count)
        chosen = chosen[..., None]
        count, start = (
            gather_clipped(jnp.asarray(part), chosen) for part in (self._counts, self._starts)
        )
        _, offset = read_cycles(count, uint64.expand_range(visits, per_class), per_class, chosen)
        return gather_clipped(jnp.asarray(self._members), start + offset).reshape(
            *position.low.shape, -1
        )


def _read_cycles(
    seed: Seed, size: Array, position: Wide, group_size: int, tag: Array | int, regroups: bool
) -> tuple[Wide, Array]:
    """The cycle and the item at `position`, in an endless sequence of cycles of `range(size)`.

    The sequence is read in groups of `group_size`, and no group repeats an item unless `size` is
    smaller than that. To achieve this, consecutive cycles share one shuffle, until a cycle ends
    exactly at the end of a group. With `regroups`, each of these cycles reads the shared shuffle in
    its own order, so that the same items do not keep meeting. Each `tag` has its own sequence.
    """
    cycle, place = uint64.divide(position, uint64.from_word(size))
    cycles_per_shuffle = group_size // jnp.gcd(size.astype(np.int32), group_size)
    shuffle_number, cycle_in_shuffle = uint64.divide(cycle, uint64.from_word(cycles_per_shuffle))
    if regroups:
        regroup_seed = derive_seed(seed, Purpose.REGROUP, *cycle, tag)
        is_needed = (size > group_size) & (cycles_per_shuffle > 1)
        # Where the result is not needed, a size of 1 leaves the shuffle in `_regroup` no work.
        regrouped = _regroup(
            regroup_seed, jnp.where(is_needed, size, 1), group_size, cycle_in_shuffle.low, place.low
        )
        place = uint64.from_word(jnp.where(is_needed, regrouped, place.low))
    item = shuffle(cycle_seed(seed, shuffle_number, tag), uint64.from_word(size), place)
    return cycle, item.low.astype(np.int32)


def _regroup(seed: Seed, size: Array, group_size: int, cycle: Array, place: Array) -> Array:
    """The place of the shared shuffle that a cycle reads at its own `place`.

    `cycle` counts from 0 among the cycles that share the shuffle. A cycle has three parts. Its
    first `head` places complete a group that the previous cycle began. Its last `tail` places begin
    a group that the next cycle completes. The `middle` places between them form whole groups.

    Think of the shared shuffle as a ring. The group that spans cycles c - 1 and c takes the
    `group_size` neighbouring places that start at `c * group_size`, so its items are distinct. A
    cycle's tail then comes directly after its head on the ring, and the two never overlap. Its
    middle reads the rest of the ring in an order that `seed` chooses, which forms new groups.
    """

    def product_modulo(a: Array, b: Array | int, modulus: Array | int) -> Array:
        """`a * b % modulus`, where the product may not fit in 32 bits."""
        return uint64.divide(uint64.multiply_words(a, b), uint64.from_word(modulus))[1].low

    head = (group_size - product_modulo(cycle, size, group_size)) % group_size
    tail = product_modulo(cycle + 1, size, group_size)
    middle = jnp.where(size > head + tail, size - head - tail, 1)
    is_middle = (place >= head) & (place < size - tail)
    place_in_middle = uint64.from_word(jnp.where(is_middle, place - head, 0))
    # Measured from the start of the head, the ring holds the head, the tail, and then the middle.
    shuffled = head + tail + shuffle(seed, uint64.from_word(middle), place_in_middle).low
    unshuffled = jnp.where(place < head, place, head + place - (size - tail))
    from_head = jnp.where(is_middle, shuffled, unshuffled)
    head_start = (product_modulo(cycle + 1, group_size, size) + size - head) % size
    return (head_start + from_head) % size


def number_classes(labels: Any) -> np.ndarray:
    """The number of each item's class, for any vector of hashable labels.

    Classes are numbered in order of first appearance, so that every process numbers them alike.
    """
    if getattr(labels, "ndim", 1) != 1 or isinstance(labels, Mapping | Set) or not len(labels):
        raise ValueError("labels must be a non-empty vector, with one label for each item")
    values = labels.tolist() if hasattr(labels, "tolist") else labels
    if any(hasattr(kind, "item") for kind in set(map(type, values))):
        # A scalar tensor hashes by identity, which would make each item a class of its own.
        values = [x.item() if hasattr(x, "item") else x for x in values]
    numbers: dict[Hashable, int] = collections.defaultdict(itertools.count().__next__)
    classes = np.fromiter(map(numbers.__getitem__, values), np.int32)
    for label, number in numbers.items():
        if (label == label) is not True:  # NaN and pandas' NA do not equal themselves
            raise ValueError(
                f"a label is missing at index {np.argmax(classes == number)}: {label!r}"
            )
    return classes


def group_by_class(classes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The indices of the items sorted by class, and the number of items in each class."""
    return np.argsort(classes, stable=True).astype(np.int32), np.bincount(classes)

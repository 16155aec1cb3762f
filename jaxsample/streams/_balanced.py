"""Classes of one dataset, in balance."""

import collections
import functools
import itertools
import math
from collections.abc import Mapping, Set
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsample._src.algorithms.feistel_shuffle import cycle_seed, shuffle
from jaxsample._src.backend.indexing import MAX_ITEMS, gather_clipped
from jaxsample._src.backend.word_ops import as_word
from jaxsample._src.inputs.arguments import read_count
from jaxsample._src.numerics import uint64
from jaxsample._src.numerics.philox import Purpose, Seed, derive_seed
from jaxsample._src.numerics.uint64 import Wide
from jaxsample.streams._base import ORDER_VERSION, Stream
from jaxsample.streams._mixture import Mixture


class Balanced(Stream):
    """Each class in proportion to `count ** (1 / temperature)`, as closely as in a `Mixture`.

    Within a class no item repeats before all were seen, also across epochs.

    Args:
        key: A PRNG key, or any Python integer.
        labels: A concrete, hashable label for each item.
        length: Positions in an epoch; by default, the number of items.
        temperature: 1 keeps the natural frequencies, and the default makes them equal.
    """

    def __init__(
        self,
        key: Array | int,
        labels: Any,
        length: int | None = None,
        *,
        temperature: float = math.inf,
    ) -> None:
        if not temperature >= 1:
            raise ValueError(
                f"temperature must be from 1 (natural) to inf (equal), got {temperature}"
            )
        self._members, counts = group_by_class(number_classes(labels))
        self._mixture = Mixture(0, counts, counts ** (1 / temperature), length)
        super().__init__(key, self._mixture.length)

    def prepare(self, epoch: Array, key: Array) -> Wide:
        return self._mixture.prepare(epoch, key)

    def at(self, prepared: Wide, position: Wide) -> Array:
        places: Any = self._mixture._with(_seed=self._seed).at(prepared, position)
        return gather_clipped(jnp.asarray(self._members), places)


class BalancedBatches(Stream):
    """Batches of `per_class` items from each of `classes_per_batch` different classes.

    A position is a whole batch, so `batch(step, 1)` has indices `[1, classes * per_class]`, class
    by class, and ranks get whole batches. All classes come up equally often. Within a class no
    item repeats before all were seen, and one comes twice in a batch only if its class is small.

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
        labels: Any,
        classes_per_batch: int,
        per_class: int,
        length: int | None = None,
    ) -> None:
        self._members, counts = group_by_class(number_classes(labels))
        classes = read_count(classes_per_batch, "classes_per_batch", 1, len(counts))
        self._shape = classes, read_count(per_class, "per_class", 1, MAX_ITEMS // classes)
        self._order_version = ORDER_VERSION
        self._counts, self._starts = (
            counts.astype(np.uint32),
            (counts.cumsum() - counts).astype(np.int32),
        )
        super().__init__(
            key, -(-len(self._members) // math.prod(self._shape)) if length is None else length
        )

    def prepare(self, epoch: Array, key: Array) -> Wide:
        return uint64.multiply_by_word(self._length, epoch)

    def at(self, prepared: Wide, position: Wide) -> Array:
        classes, per_class = self._shape
        total = len(self._counts)
        slots = uint64.expand_range(uint64.add(prepared, position), classes)
        in_groups = functools.partial(_in_groups, self._seed, regroups=self._order_version > 1)
        lap, chosen = in_groups(as_word(total), slots, classes, total)
        chosen = chosen[..., None]
        count, start = (
            gather_clipped(jnp.asarray(part), chosen) for part in (self._counts, self._starts)
        )
        _, offset = in_groups(count, uint64.expand_range(lap, per_class), per_class, chosen)
        return gather_clipped(jnp.asarray(self._members), start + offset).reshape(
            *position.low.shape, -1
        )


def _in_groups(
    seed: Seed, size: Array, count: Wide, group: int, tag: Any, regroups: bool
) -> tuple[Wide, Array]:
    """The lap and the item at `count`, in shuffles that are read `group` items at a time.

    One shuffle serves every lap until one ends with a whole group. Sharing it is what lets a group
    that spans two laps avoid repeats.
    """
    lap, place = uint64.divide(count, uint64.from_word(size))
    period = group // jnp.gcd(size.astype(np.int32), group)
    order, turn = uint64.divide(lap, uint64.from_word(period))
    if regroups:
        lap_seed = derive_seed(seed, Purpose.REGROUP, *lap, tag)
        is_needed = (size > group) & (period > 1)
        # Elsewhere a size of one leaves the shuffle inside nothing to do.
        regrouped = _regroup(lap_seed, jnp.where(is_needed, size, 1), group, turn.low, place.low)
        place = uint64.from_word(jnp.where(is_needed, regrouped, place.low))
    item = shuffle(cycle_seed(seed, order, tag), uint64.from_word(size), place)
    return lap, item.low.astype(np.int32)


def _regroup(seed: Seed, size: Array, group: int, turn: Array, place: Array) -> Array:
    """Which place of the shared shuffle a lap reads, so that each lap forms new groups.

    Think of the shuffle as a ring. The group that spans two laps takes `group` neighbours on it,
    and the next such group the next ones. So a lap's `head`, which completes a group, and its
    `tail`, which begins one, never overlap. Its other places shuffle the rest of the ring.
    """

    def product_modulo(a: Array, b: Any, modulus: Any) -> Array:
        return uint64.divide(uint64.multiply_words(a, b), uint64.from_word(modulus))[1].low

    head = (group - product_modulo(turn, size, group)) % group
    tail = product_modulo(turn + 1, size, group)
    middle = jnp.where(size > head + tail, size - head - tail, 1)
    is_middle = (place >= head) & (place < size - tail)
    within = uint64.from_word(jnp.where(is_middle, place - head, 0))
    shuffled = head + tail + shuffle(seed, uint64.from_word(middle), within).low
    unshuffled = jnp.where(place < head, place, head + place - (size - tail))
    from_head = jnp.where(is_middle, shuffled, unshuffled)
    head_start = (product_modulo(turn + 1, group, size) + size - head) % size
    return (head_start + from_head) % size


def number_classes(labels: Any) -> np.ndarray:
    """Each item's class, numbered by first appearance, which is the same in every process."""
    if getattr(labels, "ndim", 1) != 1 or isinstance(labels, Mapping | Set) or not len(labels):
        raise ValueError("labels must be a non-empty vector, with one label for each item")
    values = labels.tolist() if hasattr(labels, "tolist") else labels
    if any(hasattr(kind, "item") for kind in set(map(type, values))):
        # A scalar tensor hashes by identity, which would make each item a class of its own.
        values = [x.item() if hasattr(x, "item") else x for x in values]
    numbers: dict[Any, int] = collections.defaultdict(itertools.count().__next__)
    classes = np.fromiter(map(numbers.__getitem__, values), np.int32)
    for label, number in numbers.items():
        if (label == label) is not True:  # NaN, or pandas' NA
            raise ValueError(
                f"a label is missing at index {np.argmax(classes == number)}: {label!r}"
            )
    return classes


def group_by_class(classes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The items in order of class, and each class's count."""
    return np.argsort(classes, stable=True).astype(np.int32), np.bincount(classes)

"""The stream interface, and the batching that every stream shares."""

import abc
import functools
import hashlib
import numbers
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample._src.backend import tuning
from jaxsample._src.backend.compilation import compiled
from jaxsample._src.backend.indexing import MAX_ITEMS
from jaxsample._src.backend.jax_export import exportable
from jaxsample._src.backend.meshes import tree_varying_like
from jaxsample._src.backend.uint32_ops import as_word
from jaxsample._src.inputs.arguments import read_count, read_flag
from jaxsample._src.inputs.arrays import require_integer
from jaxsample._src.numerics import uint64
from jaxsample._src.numerics.philox import Purpose, Seed, derive_seed, seed_of
from jaxsample._src.numerics.uint64 import Wide
from jaxsample.streams._settings import (
    Setting,
    Settings,
    as_keys,
    draw_settings,
    item_seeds,
    look_up_options,
    read_settings,
)
from jaxsample.streams._step_positions import BatchLayout, StepAndRank, find_slots

MAX_EPOCH_LENGTH = 2**62
MAX_EPOCH = 2**32 - 1
# A saved sampler state records this version, so that its epoch can be finished in the same order.
# Version 1 differs in two ways: `Weighted` breaks ties by index, and `BalancedBatches` does not
# form new groups in each cycle.
ORDER_VERSION = 2

# A stream's auxiliary pytree data: the names of its children, and its static (name, value) pairs.
_AuxData = tuple[tuple[str, ...], tuple[tuple[str, Any], ...]]
_IndicesAndSeeds = tuple[Array, Wide]


@exportable
class Batch(NamedTuple):
    """One step of a stream.

    Attributes:
        indices: int32, `[batch_size]`, or `[num_replicas, batch_size]` for all ranks.
        mask: False for the slots that only pad the end of an epoch. Their indices are still valid.
        keys: A PRNG key for each item, fixed by its epoch and position.
        settings: A value for each setting that was asked for, equal on all ranks.
    """

    indices: Array
    mask: Array
    keys: Array
    settings: dict[str, Array]


class PreparedEpoch(NamedTuple):
    """An epoch's seed, and what the stream's `prepare` returned for it."""

    seed: Seed
    prepared: Any


class Stream(abc.ABC):  # noqa: B024 (`__init__` requires one of two methods)
    """An order of indices for each epoch, as a pure function of (seed, epoch, position).

    A stream is a frozen pytree. To write one, call `super().__init__` and define `index_at`; also
    define `prepare` if an epoch needs work up front. Every subclass is registered as a pytree. Its
    attributes are the children, apart from those named in the class attribute `static`.

    Args:
        key: A PRNG key, or any Python integer. An integer from 0 to 2**64 - 1 is equivalent to
            JAX's Threefry key for that integer.
        length: The number of positions in an epoch, up to 2**62.
    """

    static: ClassVar[tuple[str, ...]] = ()

    def __init__(self, key: Array | int, length: int) -> None:
        if type(self).at is Stream.at:
            if type(self).index_at is Stream.index_at:
                raise TypeError(f"{type(self).__name__} must define index_at")
            read_count(length, "the length of a stream that defines index_at", 1, MAX_ITEMS)
        self._seed = read_seed(key)
        self._length = uint64.from_int(read_count(length, "length", 1, MAX_EPOCH_LENGTH))

    def prepare(self, epoch: Array, key: Array) -> Any:
        """Compute what `index_at` needs for one epoch. By default this is the epoch's `key`."""
        return key

    def index_at(self, prepared: Any, position: Array) -> Array:
        """The index at each position of an epoch. Define this in a stream of your own.

        Args:
            prepared: What `prepare` returned for the epoch.
            position: A traced int32 array of any shape, whose values are below `length`.

        Returns:
            Integer indices in the shape of `position`.
        """
        self._require_item_indices()
        return _require_int32(self.at(prepared, uint64.from_word(position)))

    def at(self, prepared: Any, position: Wide) -> Array | Wide:
        """`index_at` with 64-bit positions. Define it instead for 2**31 or more positions or items.

        If an epoch has at most 2**32 positions, `position.low` holds the whole position. Return
        int32 indices, or a `Wide` if int32 cannot hold them.
        """
        indices = self.index_at(prepared, position.low.astype(np.int32))
        is_array = isinstance(indices, Array | np.ndarray)
        if not is_array or indices.dtype.kind not in "iu" or indices.shape != position.low.shape:
            found = f"{indices.dtype}{list(indices.shape)}" if is_array else type(indices).__name__
            raise TypeError(
                f"{type(self).__name__}.index_at must return integers in the shape of position, "
                f"{list(position.low.shape)}, got {found}"
            )
        return indices

    @property
    def length(self) -> int:
        """The number of positions in an epoch."""
        return uint64.to_int(self._length)

    def steps_per_epoch(
        self, batch_size: int, num_replicas: int = 1, drop_last: bool = False
    ) -> int:
        """How many steps of `batch` make one epoch."""
        steps, rest = divmod(
            self.length, BatchLayout.read(batch_size, num_replicas).global_batch_size
        )
        return steps + (rest > 0 and not read_flag(drop_last, "drop_last"))

    def batch(
        self,
        step: Array | int,
        batch_size: int,
        *,
        num_replicas: int | None = None,
        rank: Array | int | None = None,
        drop_last: bool = False,
        endless: bool = False,
        settings: Mapping[str, Setting] | None = None,
    ) -> Batch:
        """The batch for a training step. Steps keep counting from one epoch into the next.

        Args:
            step: The step's number, below 2**32. It may be traced, and a negative traced step
                gives a batch whose mask is all False.
            batch_size: The number of items for each rank.
            num_replicas: The number of ranks that share the order. Rank r takes the positions r,
                r + num_replicas, and so on.
            rank: The rank whose batch is wanted, which may be traced. By default, the batches of
                all ranks are returned.
            drop_last: Skip an epoch's last step if it would need padding.
            endless: Fill an epoch's last step from the next epoch, so that nothing is padding.
            settings: Values to draw once for the step, by name.

        Examples:
            >>> js.streams.Sequential(5).batch(1, 3)[:2]
            (Array([3, 4, 0], dtype=int32), Array([ True,  True, False], dtype=bool))
        """
        self._require_item_indices()
        layout = BatchLayout.read(batch_size, num_replicas, drop_last, endless)
        step_and_rank = StepAndRank.read(step, num_replicas, rank)
        known_length = not isinstance(self._length.low, jax.core.Tracer)
        if drop_last and not endless and known_length and self.length < layout.global_batch_size:
            raise ValueError(
                f"drop_last leaves no step: {self.length} items, {layout.global_batch_size} a step"
            )
        batch = _batch(self, step_and_rank, layout, read_settings(settings or {}))
        return batch._replace(settings=look_up_options(settings or {}, batch.settings))

    def epoch(self, epoch: Array | int) -> "Stream":
        """A stream that repeats the given epoch, with the work of `prepare` done once, here."""
        if not isinstance(epoch, jax.core.Tracer):
            epoch = as_word(np.uint32(read_count(epoch, "epoch", 0, MAX_EPOCH)))
        return _one_epoch(self, epoch)

    def _prepare_epoch(self, epoch: Array) -> PreparedEpoch:
        seed = self._epoch_seed(epoch)
        return PreparedEpoch(seed, self.prepare(as_word(epoch), as_keys(Wide(*seed))))

    def _epoch_seed(self, epoch: Array) -> Seed:
        return derive_seed(self._seed, Purpose.EPOCH, epoch)

    def _require_item_indices(self) -> None:  # noqa: B027 (most streams have nothing to check)
        """Raise if the indices number something other than items, as those of `Bucketed` do."""

    def _with_order_version(self, version: int) -> "Stream":
        """This stream with the orders of the given `ORDER_VERSION`, to finish a saved epoch.

        Most streams have the same order in every version, and are returned unchanged.
        """
        return self._with(_order_version=version) if "_order_version" in self.static else self

    def _with(self, **attributes: Any) -> Self:
        """A copy of this stream with some attributes replaced."""
        return self._from_attributes(vars(self) | attributes)

    @classmethod
    def _from_attributes(cls, attributes: dict[str, Any]) -> Self:
        """Build a stream without `__init__`, whose checks need concrete values."""
        stream = object.__new__(cls)
        vars(stream).update(attributes)
        return stream

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            raise AttributeError(f"a stream is frozen: cannot assign to {name}")
        if name not in self.static:
            # Checkpoint libraries can restore NumPy arrays, but not NumPy scalars.
            value = jax.tree.map(lambda x: np.asarray(x) if isinstance(x, np.generic) else x, value)
        super().__setattr__(name, value)

    def __init_subclass__(cls) -> None:
        """Check each subclass, and register it as a pytree and for `jax.export`."""
        if isinstance(cls.static, str) and len(cls.static) > 1:
            raise TypeError(f"static must be a tuple of names, such as ({cls.static!r},)")
        nearest = next(vars(base) for base in cls.__mro__ if {"at", "index_at"} & vars(base).keys())
        if "at" not in nearest and cls.at is not Stream.at:
            raise TypeError(
                f"{cls.__name__} inherits `at`, which would bypass its index_at: keep the other "
                "stream as an attribute, and call that stream's index_at"
            )

        def flatten(stream: Stream) -> tuple[list[Any], _AuxData]:
            children = {k: v for k, v in vars(stream).items() if k not in cls.static}
            static = tuple((name, getattr(stream, name)) for name in cls.static)
            return list(children.values()), (tuple(children), static)

        def flatten_with_keys(stream: Stream) -> tuple[list[Any], _AuxData]:
            children, (names, static) = flatten(stream)
            keys = map(jax.tree_util.GetAttrKey, names)
            return list(zip(keys, children, strict=True)), (names, static)

        def unflatten(aux_data: _AuxData, children: Iterable[Any]) -> Stream:
            names, static = aux_data
            return cls._from_attributes(dict(zip(names, children, strict=True)) | dict(static))

        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
        exportable(cls)


class _OneEpoch(Stream):
    """What `Stream.epoch` returns. It stores one epoch's seed and preparation for every epoch."""

    def __init__(self, stream: Stream, epoch: Array) -> None:
        self._seed, self._prepared = stream._prepare_epoch(epoch)
        self._length, self._stream = stream._length, stream

    def epoch(self, epoch: Array | int) -> Stream:
        return self._stream.epoch(epoch)

    def _epoch_seed(self, epoch: Array) -> Seed:
        return self._seed

    def _require_item_indices(self) -> None:
        self._stream._require_item_indices()

    def _with_order_version(self, version: int) -> Stream:
        return self._with(_stream=self._stream._with_order_version(version))

    def prepare(self, epoch: Array, key: Array) -> Any:
        return self._prepared

    def at(self, prepared: Any, position: Wide) -> Array | Wide:
        return self._stream.at(prepared, position)


@compiled()
def _one_epoch(stream: Stream, epoch: Array) -> Stream:
    require_integer(epoch, "epoch")
    return _OneEpoch(stream, epoch)


def read_seed(key: Array | int) -> Seed:
    """The 64-bit seed of a PRNG key or an integer. An integer outside `range(2**64)` is hashed."""
    if isinstance(key, Array) or np.ndim(key):
        return seed_of(key)  # type: ignore[arg-type]
    if not isinstance(key, numbers.Integral):
        raise TypeError(f"a seed must be an integer or a PRNG key, got {key!r}")
    seed = int(key)
    if not 0 <= seed < 2**64:
        seed = int.from_bytes(hashlib.sha256(hex(seed).encode()).digest()[:8])
    return Seed(*uint64.from_int(seed))


@compiled("layout", "settings")
def _batch(stream: Stream, step: StepAndRank, layout: BatchLayout, settings: Settings) -> Batch:
    epoch, step_in_epoch, wraps, position, is_valid = find_slots(step, layout, stream._length)
    if layout.endless:
        mask = wraps.high == 0  # an epoch's number must fit in 32 bits
        indices, seeds = _read_across_epochs(stream, wraps.low, position)
    else:
        mask = wraps.low == 0
        indices, seeds = _indices_and_seeds(stream, stream._prepare_epoch(epoch), position)
    drawn = draw_settings(stream._epoch_seed(epoch), settings, step_in_epoch)
    return Batch(indices, mask & is_valid, as_keys(seeds), drawn)


def _require_int32(indices: Array | Wide) -> Array:
    if isinstance(indices, Wide):
        raise ValueError(f"JAX indices are int32: read over {MAX_ITEMS} items through torch_compat")
    return indices.astype(np.int32)


def _indices_and_seeds(stream: Stream, epoch: PreparedEpoch, position: Wide) -> _IndicesAndSeeds:
    return _require_int32(stream.at(epoch.prepared, position)), item_seeds(epoch.seed, position)


def _read_across_epochs(stream: Stream, epochs: Array, position: Wide) -> _IndicesAndSeeds:
    """The indices and item seeds of a batch in which each slot has its own epoch.

    A loop prepares each of the epochs once. The number of slots that an epoch fills is not static,
    so they are read in windows of a fixed width. An epoch that fills few slots then costs one
    window, rather than a read of the whole batch.
    """
    shape, size, width = epochs.T.shape, epochs.size, min(epochs.size, tuning.ENDLESS_READ_WINDOW)
    # Transposing puts the slots of all ranks in the stream's order, so the epochs are sorted.
    epochs = epochs.T.ravel()
    # The padding leaves room for a whole window to start at the last slot.
    position = jax.tree.map(lambda part: jnp.pad(part.T.ravel(), (0, width)), position)

    def read_epoch(state: tuple[Array, _IndicesAndSeeds]) -> tuple[Array, _IndicesAndSeeds]:
        start, results = state
        epoch = stream._prepare_epoch(epochs[start])
        end = jnp.searchsorted(epochs, epochs[start], side="right").astype(np.int32)

        def read_window(number: Array, results: _IndicesAndSeeds) -> _IndicesAndSeeds:
            # The last window may run past `end`. The next epoch overwrites those slots.
            offset = start + number * width
            window = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, offset, width), position)
            write = functools.partial(lax.dynamic_update_slice_in_dim, start_index=offset, axis=0)
            return jax.tree.map(write, results, _indices_and_seeds(stream, epoch, window))

        windows = -((start - end) // width)  # rounded up
        results = lax.fori_loop(np.int32(0), windows, read_window, results)
        # An epoch number that has overflowed is out of order, so `end` alone might not advance.
        return jnp.maximum(end, start + 1), results

    shapes = jax.eval_shape(
        lambda: _indices_and_seeds(stream, stream._prepare_epoch(epochs[0]), position)
    )
    initial = jnp.int32(0), jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
    initial = tree_varying_like(initial, stream, epochs)
    _, results = lax.while_loop(lambda state: state[0] < size, read_epoch, initial)
    # Drop the padding, and undo the flattening and the transpose.
    return jax.tree.map(
        lambda x: x[:size].reshape(shape + x.shape[1:]).swapaxes(0, len(shape) - 1), results
    )

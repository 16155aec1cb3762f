"""The stream interface, and the batching that every stream shares."""

import functools
import hashlib
import numbers
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample._src.backend import tuning
from jaxsample._src.backend.compilation import compiled
from jaxsample._src.backend.export import exportable
from jaxsample._src.backend.indexing import MAX_ITEMS
from jaxsample._src.backend.meshes import tree_varying_like
from jaxsample._src.backend.word_ops import as_word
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
from jaxsample.streams._steps import BatchLayout, Step, find_slots

MAX_EPOCH_LENGTH = 2**62
MAX_EPOCH = 2**32 - 1
# In version 1, `Weighted` broke ties by index, and `BalancedBatches` did not regroup each lap.
ORDER_VERSION = 2


@exportable
class Batch(NamedTuple):
    """One step of a stream.

    Attributes:
        indices: int32, `[batch_size]`, or `[num_replicas, batch_size]` for all ranks.
        mask: False where an index only pads the end of an epoch. Padding holds valid indices.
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


class Stream:
    """An order of indices for each epoch, as a pure function of (seed, epoch, position).

    A stream is a frozen pytree. To write one, call `super().__init__` and define `index_at`; also
    define `prepare` if an epoch needs work up front. Attributes are pytree children, apart from
    those named in `static`.

    Args:
        key: A PRNG key, or any Python integer. A seed s below 2**64 is the Threefry key of s.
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
        """What `index_at` needs for one epoch. By default that is `key`, the epoch's PRNG key."""
        return key

    def index_at(self, prepared: Any, position: Array) -> Array:
        """The index at each position of an epoch. Define this in a stream of your own.

        Args:
            prepared: What `prepare` returned for the epoch.
            position: A traced int32 array of any shape, whose values are below `length`.

        Returns:
            Integer indices in the shape of `position`.
        """
        return _require_int32(self.at(prepared, uint64.from_word(position)))

    def at(self, prepared: Any, position: Wide) -> Array | Wide:
        """`index_at` in 64 bits. Define it instead for 2**31 positions or items, or more.

        `position.low` is the whole position in a stream of up to 2**32. Return int32, or `Wide`
        for indices that int32 cannot hold.
        """
        return self.index_at(prepared, position.low.astype(np.int32))

    @property
    def length(self) -> int:
        """The number of positions in an epoch."""
        return uint64.to_int(self._length)

    def steps_per_epoch(
        self, batch_size: int, num_replicas: int = 1, drop_last: bool = False
    ) -> int:
        """How many steps of `batch` make one epoch."""
        steps, rest = divmod(self.length, BatchLayout.read(batch_size, num_replicas).span)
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
        """The batch for a training step, which counts on from one epoch into the next.

        Args:
            step: Below 2**32, and may be traced. A negative traced step is masked out.
            batch_size: Items for each rank.
            num_replicas: Ranks that share the order. Rank r takes positions r, r + world, ...
            rank: One rank, which may be traced. By default, all of them.
            drop_last: Skip an epoch's last step if it would need padding.
            endless: Fill an epoch's last step from the next epoch, so that nothing is padding.
            settings: Values to draw once for the step, by name.

        Examples:
            >>> js.streams.Sequential(5).batch(1, 3)[:2]
            (Array([3, 4, 0], dtype=int32), Array([ True,  True, False], dtype=bool))
        """
        self._require_item_indices()
        layout = BatchLayout.read(batch_size, num_replicas, drop_last, endless)
        wanted = Step.read(step, num_replicas, rank)
        known_length = not isinstance(self._length.low, jax.core.Tracer)
        if drop_last and not endless and known_length and self.length < layout.span:
            raise ValueError(f"drop_last leaves no step: {self.length} items, {layout.span} a step")
        batch = _batch(self, wanted, layout, read_settings(settings or {}))
        return batch._replace(settings=look_up_options(settings or {}, batch.settings))

    def epoch(self, epoch: Array | int) -> "Stream":
        """One epoch with `prepare` already done, as a stream that repeats it."""
        if not isinstance(epoch, jax.core.Tracer):
            epoch = as_word(np.uint32(read_count(epoch, "epoch", 0, MAX_EPOCH)))
        return _one_epoch(self, epoch)

    def _prepare_epoch(self, epoch: Array) -> PreparedEpoch:
        seed = self._epoch_seed(epoch)
        return PreparedEpoch(seed, self.prepare(as_word(epoch), as_keys(Wide(*seed))))

    def _epoch_seed(self, epoch: Array) -> Seed:
        return derive_seed(self._seed, Purpose.EPOCH, epoch)

    def _require_item_indices(self) -> None:
        """Raise if this stream's indices would be mistaken for those of items."""

    def _in_order_version(self, version: int) -> "Stream":
        """The stream in which a saved epoch goes on. Most orders have only ever had one version."""
        return self._with(_order_version=version) if "_order_version" in self.static else self

    def _with(self, **attributes: Any) -> Self:
        return self._assemble(vars(self) | attributes)

    @classmethod
    def _assemble(cls, attributes: dict[str, Any]) -> Self:
        stream = object.__new__(cls)
        vars(stream).update(attributes)
        return stream

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            raise AttributeError(f"a stream is frozen: cannot assign to {name}")
        if name not in self.static:  # checkpoint libraries restore arrays, but no NumPy scalars
            value = jax.tree.map(lambda x: np.asarray(x) if isinstance(x, np.generic) else x, value)
        super().__setattr__(name, value)

    def __init_subclass__(cls) -> None:
        if "index_at" in vars(cls) and "at" not in vars(cls) and cls.at is not Stream.at:
            raise TypeError(
                f"{cls.__name__} inherits `at`, which would bypass its index_at: keep the other "
                "stream as an attribute, and call that stream's index_at"
            )

        def flatten(stream: Stream) -> tuple[list[Any], Any]:
            children = {k: v for k, v in vars(stream).items() if k not in cls.static}
            static = tuple((name, getattr(stream, name)) for name in cls.static)
            return list(children.values()), (tuple(children), static)

        def flatten_with_keys(stream: Stream) -> tuple[list[Any], Any]:
            children, layout = flatten(stream)
            keys = map(jax.tree_util.GetAttrKey, layout[0])
            return list(zip(keys, children, strict=True)), layout

        def unflatten(layout: Any, children: Any) -> Stream:
            return cls._assemble(dict(zip(layout[0], children, strict=True)) | dict(layout[1]))

        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
        exportable(cls)


class _OneEpoch(Stream):
    def __init__(self, stream: Stream, epoch: Array) -> None:
        self._seed, self._prepared = stream._prepare_epoch(epoch)
        self._length, self._stream = stream._length, stream

    def epoch(self, epoch: Array | int) -> Stream:
        return self._stream.epoch(epoch)

    def _epoch_seed(self, epoch: Array) -> Seed:
        return self._seed

    def _require_item_indices(self) -> None:
        self._stream._require_item_indices()

    def _in_order_version(self, version: int) -> Stream:
        return self._with(_stream=self._stream._in_order_version(version))

    def prepare(self, epoch: Array, key: Array) -> Any:
        return self._prepared

    def at(self, prepared: Any, position: Wide) -> Array | Wide:
        return self._stream.at(prepared, position)


@compiled()
def _one_epoch(stream: Stream, epoch: Array) -> Stream:
    require_integer(epoch, "epoch")
    return _OneEpoch(stream, epoch)


def read_seed(key: Array | int) -> Seed:
    if isinstance(key, Array) or np.ndim(key):
        return seed_of(key)  # type: ignore[arg-type]
    if not isinstance(key, numbers.Integral):
        raise TypeError(f"a seed must be an integer or a PRNG key, got {key!r}")
    seed = int(key)
    if not 0 <= seed < 2**64:
        seed = int.from_bytes(hashlib.sha256(hex(seed).encode()).digest()[:8])
    return Seed(*uint64.from_int(seed))


@compiled("layout", "settings")
def _batch(stream: Stream, step: Step, layout: BatchLayout, settings: Settings) -> Batch:
    epoch, step_in_epoch, laps, position, is_real = find_slots(step, layout, stream._length)
    if layout.endless:
        mask = laps.high == 0
        indices, seeds = _read_across_epochs(stream, laps.low, position)
    else:
        mask = laps.low == 0
        indices, seeds = _read(stream, stream._prepare_epoch(epoch), position)
    drawn = draw_settings(stream._epoch_seed(epoch), settings, step_in_epoch)
    return Batch(indices, mask & is_real, as_keys(seeds), drawn)


def _require_int32(indices: Array | Wide) -> Array:
    if isinstance(indices, Wide):
        raise ValueError(f"JAX indices are int32: read over {MAX_ITEMS} items through torch_compat")
    return indices.astype(np.int32)


def _read(stream: Stream, epoch: PreparedEpoch, position: Wide) -> tuple[Array, Wide]:
    return _require_int32(stream.at(epoch.prepared, position)), item_seeds(epoch.seed, position)


def _read_across_epochs(stream: Stream, epochs: Array, position: Wide) -> tuple[Array, Wide]:
    """Prepare each epoch once and read its stretch in windows, so that short epochs cost little."""
    shape, size, width = epochs.T.shape, epochs.size, min(epochs.size, tuning.ENDLESS_READ_WINDOW)
    epochs = epochs.T.ravel()  # in the order of the stream, and so sorted
    position = jax.tree.map(lambda part: jnp.pad(part.T.ravel(), (0, width)), position)

    def read_epoch(state: tuple[Array, Any]) -> tuple[Array, Any]:
        start, found = state
        epoch = stream._prepare_epoch(epochs[start])
        end = jnp.searchsorted(epochs, epochs[start], side="right").astype(np.int32)

        def read_window(number: Array, found: Any) -> Any:
            at = start + number * width  # what runs past `end` is overwritten by the next epoch
            window = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, at, width), position)
            put = functools.partial(lax.dynamic_update_slice_in_dim, start_index=at, axis=0)
            return jax.tree.map(put, found, _read(stream, epoch, window))

        found = lax.fori_loop(np.int32(0), -((start - end) // width), read_window, found)
        return jnp.maximum(end, start + 1), found

    shapes = jax.eval_shape(lambda: _read(stream, stream._prepare_epoch(epochs[0]), position))
    blank = jnp.int32(0), jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
    blank = tree_varying_like(blank, stream, epochs)
    _, found = lax.while_loop(lambda state: state[0] < size, read_epoch, blank)
    return jax.tree.map(
        lambda x: x[:size].reshape(shape + x.shape[1:]).swapaxes(0, len(shape) - 1), found
    )

"""Reads a stream for a data loader on the host, in large chunks that all have one shape.

A loader wants every `stride`-th position from some start. Each compiled function takes that range
as an array, so a new start, stride or count needs no new compilation.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample._src.backend import tuning
from jaxsample._src.backend.compilation import compiled
from jaxsample._src.backend.indexing import counters
from jaxsample._src.numerics import uint64
from jaxsample._src.numerics.uint64 import Wide
from jaxsample.streams._base import PreparedEpoch, Stream
from jaxsample.streams._settings import Settings, draw_settings, item_seeds

Kernel = Callable[[Any, PreparedEpoch, Wide], Array | Wide]
"""A function `(data, epoch, positions)` with a result for each position. `data` is any pytree, and
is usually the stream."""


class Chunking(NamedTuple):
    """The shape of a chunk. It is filled a piece at a time, and unneeded pieces are skipped.

    Attributes:
        piece_size: The number of positions in a piece.
        piece_count: The number of pieces in a chunk.
        data_can_change: Whether the kernel's data can change between chunks, as priorities do. If
            it can, a reader must not compute the next chunk ahead of time.
    """

    piece_size: int = tuning.CHUNK_PIECE_SIZE
    piece_count: int = tuning.PIECES_PER_CHUNK
    data_can_change: bool = False

    @property
    def size(self) -> int:
        return self.piece_size * self.piece_count


LIVE_CHUNKING = Chunking(
    tuning.LIVE_CHUNK_PIECE_SIZE, tuning.PIECES_PER_LIVE_CHUNK, data_can_change=True
)


def indices_kernel(stream: Stream, epoch: PreparedEpoch, position: Wide) -> Array | Wide:
    return stream.at(epoch.prepared, position)


def seeds_kernel(stream: Stream, epoch: PreparedEpoch, position: Wide) -> Wide:
    return item_seeds(epoch.seed, position)


@compiled()
def prepare_epoch(stream: Stream, epoch: Array) -> PreparedEpoch:
    return stream._prepare_epoch(epoch)


def start_chunk(
    kernel: Kernel, data: Any, epoch: PreparedEpoch, positions: range, chunking: Chunking
) -> Array | Wide:
    """Start computing `kernel` at up to `chunking.size` positions, and return without waiting."""
    return _chunk(kernel, data, epoch, _pack_range(positions), chunking)


def finish_chunk(chunk: Array | Wide, count: int) -> np.ndarray:
    """Wait for a chunk, and return its first `count` results. A `Wide` becomes int64."""
    if isinstance(chunk, Wide):
        high, low = (np.asarray(word)[:count] for word in chunk)
        return (high.astype(np.int64) << 32) | low
    return np.asarray(chunk)[:count]


def settings_of_steps(
    stream: Stream, epoch: int, steps: range, settings: Settings
) -> dict[str, np.ndarray]:
    """Each setting's value in each of the steps."""
    size = tuning.SETTINGS_PER_CHUNK
    chunks = [
        _settings_chunk(
            stream, np.uint32(epoch), _pack_range(steps[start : start + size]), settings
        )
        for start in range(0, len(steps), size)
    ]
    return {
        name: np.concatenate([chunk[name] for chunk in chunks])[: len(steps)]
        for name, _ in settings
    }


def _pack_range(positions: range) -> np.ndarray:
    """A range as four uint32: the high and low words of its start, its stride, and its length.

    Passing one argument to JAX is quicker than passing four.
    """
    return np.array([*divmod(positions.start, 2**32), positions.step, len(positions)], np.uint32)


def _positions_at(packed_range: Array, numbers: Array) -> Wide:
    """The positions at the indices `numbers` of a range. An index past its end gives the last."""
    high, low, stride, count = (packed_range[i] for i in range(4))
    return uint64.add(
        Wide(high, low), uint64.multiply_words(jnp.minimum(numbers, count - 1), stride)
    )


@compiled("kernel", "chunking")
def _chunk(
    kernel: Kernel, data: Any, epoch: PreparedEpoch, packed_range: Array, chunking: Chunking
) -> Array | Wide:
    """The kernel's results for a range, padded to `chunking.size` along the first axis."""

    @jax.jit  # so that `eval_shape` and the loop share one trace
    def compute_piece(piece: Array) -> Array | Wide:
        numbers = counters((chunking.piece_size,)) + piece * chunking.piece_size
        return kernel(data, epoch, _positions_at(packed_range, numbers))

    def fill_piece(piece: Array, chunk: Array | Wide) -> Array | Wide:
        return jax.tree.map(
            lambda whole, part: whole.at[piece].set(part), chunk, compute_piece(piece)
        )

    shapes = jax.eval_shape(compute_piece, np.uint32(0))
    zeros = jax.tree.map(
        lambda part: jnp.zeros((chunking.piece_count, *part.shape), part.dtype), shapes
    )
    count = packed_range[3]
    pieces_needed = (count - 1) // chunking.piece_size + 1
    chunk = lax.fori_loop(np.uint32(0), pieces_needed, fill_piece, zeros)
    return jax.tree.map(lambda whole: lax.collapse(whole, 0, 2), chunk)


@compiled("settings")
def _settings_chunk(
    stream: Stream, epoch: Array, packed_range: Array, settings: Settings
) -> dict[str, Array]:
    steps = _positions_at(packed_range, counters((tuning.SETTINGS_PER_CHUNK,)))
    return draw_settings(stream._epoch_seed(epoch), settings, steps)

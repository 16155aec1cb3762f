"""Reading a stream for a loader on the host, in large chunks of one shape.

A loader wants every `stride`-th position from some start. Each compiled call takes such a range
as data, so that no start, stride or count compiles anew.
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
"""From a stream or other data, an epoch and positions, to a result for each position."""


class Chunking(NamedTuple):
    """The shape of a chunk. Only the pieces that a range reaches are computed."""

    piece: int = tuning.CHUNK_PIECE_SIZE
    pieces: int = tuning.PIECES_PER_CHUNK
    is_live: bool = False  # the data changes, so the next chunk may not be computed early

    @property
    def size(self) -> int:
        return self.piece * self.pieces


LIVE_CHUNKING = Chunking(tuning.LIVE_CHUNK_PIECE_SIZE, tuning.PIECES_PER_LIVE_CHUNK, is_live=True)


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
    return _chunk(kernel, data, epoch, _pack(positions), chunking)


def finish_chunk(chunk: Array | Wide, count: int) -> np.ndarray:
    """Wait for a chunk, and return its first `count` results."""
    if isinstance(chunk, Wide):
        return np.asarray(chunk.high)[:count].astype(np.int64) << 32 | np.asarray(chunk.low)[:count]
    return np.asarray(chunk)[:count]


def settings_of_steps(
    stream: Stream, epoch: int, steps: range, settings: Settings
) -> dict[str, np.ndarray]:
    """Each setting's value in each of the steps."""
    size = tuning.SETTINGS_PER_CHUNK
    chunks = [
        _settings_chunk(stream, np.uint32(epoch), _pack(steps[start : start + size]), settings)
        for start in range(0, len(steps), size)
    ]
    return {
        name: np.concatenate([chunk[name] for chunk in chunks])[: len(steps)]
        for name, _ in settings
    }


def _pack(positions: range) -> np.ndarray:
    """A range as four 32-bit words, because passing one argument to JAX is quicker than four."""
    return np.array([*divmod(positions.start, 2**32), positions.step, len(positions)], np.uint32)


def _positions_at(packed_range: Array, numbers: Array) -> Wide:
    """`range[numbers]`. Numbers past the end of the range give its last position."""
    high, low, stride, count = (packed_range[i] for i in range(4))
    return uint64.add(
        Wide(high, low), uint64.multiply_words(jnp.minimum(numbers, count - 1), stride)
    )


@compiled("kernel", "chunking")
def _chunk(
    kernel: Kernel, data: Any, epoch: PreparedEpoch, packed_range: Array, chunking: Chunking
) -> Array | Wide:
    @jax.jit  # so that `eval_shape` and the loop share one trace
    def compute(piece: Array) -> Array | Wide:
        numbers = counters((chunking.piece,)) + piece * chunking.piece
        return kernel(data, epoch, _positions_at(packed_range, numbers))

    def fill(piece: Array, chunk: Array | Wide) -> Array | Wide:
        return jax.tree.map(lambda whole, part: whole.at[piece].set(part), chunk, compute(piece))

    shapes = jax.eval_shape(compute, np.uint32(0))
    blank = jax.tree.map(lambda part: jnp.zeros((chunking.pieces, *part.shape), part.dtype), shapes)
    pieces_needed = (packed_range[3] - 1) // chunking.piece + 1
    chunk = lax.fori_loop(np.uint32(0), pieces_needed, fill, blank)
    return jax.tree.map(lambda whole: lax.collapse(whole, 0, 2), chunk)


@compiled("settings")
def _settings_chunk(
    stream: Stream, epoch: Array, packed_range: Array, settings: Settings
) -> dict[str, Array]:
    steps = _positions_at(packed_range, counters((tuning.SETTINGS_PER_CHUNK,)))
    return draw_settings(stream._epoch_seed(epoch), settings, steps)

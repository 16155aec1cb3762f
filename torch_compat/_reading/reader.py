"""Reading a stream into NumPy arrays, a chunk at a time."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample import _bits, _wide
from jaxsample._bits import Purpose, Seed
from jaxsample._mesh import compiled
from jaxsample._wide import Wide
from jaxsample.streams import Stream, _settings
from jaxsample.streams._base import MAX_EPOCH, read_seed
from torch_compat._bridge.runtime import on_cpu

Kernel = Callable[[Any, tuple[Seed, Any], Wide], Any]
"""From the stream or other data, the opened epoch and positions, to an item for each position."""

_STEPS = 2**10


class Chunking(NamedTuple):
    """A chunk has one shape, so that nothing compiles twice, and is filled a piece at a time."""

    piece: int = 2**13
    pieces: int = 4
    is_live: bool = False  # the data changes, so the next chunk may not be computed early

    @property
    def size(self) -> int:
        return self.piece * self.pieces


class Reader:
    """One rank's view of one pass: every `stride`-th position of an epoch.

    Past the epoch's end a finite pass wraps round, which is its padding. An endless pass goes on
    through the stream's epochs, and its own `epoch` chooses an unrelated series of those.
    """

    def __init__(
        self, stream: Stream, seed: int, epoch: int, stride: int, endless: bool, chunking: Chunking
    ) -> None:
        self._host_stream, self._length = stream._with(_seed=read_seed(seed)), stream.length
        self._stride, self.is_endless, self._chunking = stride, endless, chunking
        self._series, self._epoch = (epoch, 0) if endless else (0, epoch)
        self._opened: tuple[int, Any] = -1, None
        self._ahead: dict[tuple[Kernel, int], Any] = {}

    @functools.cached_property
    def _stream(self) -> Stream:
        stream = self._host_stream
        with on_cpu():
            if self._series:
                stream = stream._with(_seed=_series_seed(stream._seed, np.uint32(self._series)))
            return jax.device_put(stream)

    def positions(self, first: int, count: int) -> np.ndarray:
        positions = np.arange(first, first + count * self._stride, self._stride)
        return positions if positions[-1] < self._length else positions % self._length

    def indices(self, first: int, count: int) -> np.ndarray:
        return self.read(_indices, first, count)

    def seeds(self, first: int, count: int) -> np.ndarray:
        return self.read(_seeds, first, count)

    def settings(self, settings: _settings.Settings, first: int, count: int) -> dict[str, list]:
        """The values for `count` steps in a row."""
        with on_cpu():
            chunks = [
                _draw_settings(
                    self._stream, np.uint32(self._epoch), _words(step, 1, _STEPS), settings
                )
                for step in range(first, first + count, _STEPS)
            ]
        return {
            name: np.concatenate([chunk[name] for chunk in chunks])[:count].tolist()
            for name, _ in settings
        }

    def read(self, kernel: Kernel, first: int, count: int, data: Any = None) -> np.ndarray:
        """What `kernel` makes of `data`, or else the stream, at `count` positions from `first`."""
        data, parts = self._stream if data is None else data, []
        while count:
            lap, position = divmod(first, self._length)
            run = min(count, self._run_from(position))
            with on_cpu():
                opened = self._open(lap if self.is_endless else self._epoch)
                chunk = self._ahead.pop((kernel, first), None)
                if chunk is None:
                    words = _words(position, self._stride, run)
                    chunk = _read_chunk(kernel, data, opened, words, self._chunking)
                first, position = first + run * self._stride, position + run * self._stride
                if position < self._length and not self._chunking.is_live:
                    # XLA works on the next chunk while Python hands this one out.
                    words = _words(position, self._stride, self._run_from(position))
                    self._ahead[kernel, first] = _read_chunk(
                        kernel, data, opened, words, self._chunking
                    )
            if isinstance(chunk, Wide):
                chunk = np.asarray(chunk.high).astype(np.int64) << 32 | np.asarray(chunk.low)
            parts.append(np.asarray(chunk)[:run])
            count -= run
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _run_from(self, position: int) -> int:
        return min(self._chunking.size, -((position - self._length) // self._stride))

    def _open(self, epoch: int) -> Any:
        if epoch > MAX_EPOCH:
            raise OverflowError(f"an endless stream ends after {MAX_EPOCH + 1} epochs")
        if self._opened[0] != epoch:
            self._opened = epoch, _open(self._stream, np.uint32(epoch))
        return self._opened[1]


def _words(first: int, stride: int, count: int) -> np.ndarray:
    """An arithmetic progression, packed so that it crosses to JAX as one argument."""
    return np.array([*divmod(first, 2**32), stride, count], np.uint32)


def _terms(words: Array, numbers: Array) -> Wide:
    """Terms of the progression. Those past its end repeat the last."""
    steps = _wide.product(jnp.minimum(numbers, words[3] - 1), words[2])
    return _wide.add(Wide(words[0], words[1]), steps)


@compiled()
def _series_seed(seed: Seed, series: Array) -> Seed:
    return _bits.derive(seed, Purpose.SERIES, series)


@compiled()
def _open(stream: Stream, epoch: Array) -> Any:
    return stream._open(epoch)


def _indices(stream: Stream, opened: Any, position: Wide) -> Any:
    return stream.at(opened[1], position)


def _seeds(stream: Stream, opened: Any, position: Wide) -> Wide:
    return _settings.item_seeds(opened[0], position)


@compiled("kernel", "chunking")
def _read_chunk(kernel: Kernel, data: Any, opened: Any, words: Array, chunking: Chunking) -> Any:
    @jax.jit  # traced once, for the shapes and the loop
    def read(piece: Array) -> Any:
        numbers = _bits.counters((chunking.piece,)) + piece * chunking.piece
        return kernel(data, opened, _terms(words, numbers))

    def fill(piece: Array, chunk: Any) -> Any:
        return jax.tree.map(lambda whole, part: whole.at[piece].set(part), chunk, read(piece))

    shapes = jax.eval_shape(read, np.uint32(0))
    blank = jax.tree.map(lambda part: jnp.zeros((chunking.pieces, *part.shape), part.dtype), shapes)
    chunk = lax.fori_loop(np.uint32(0), (words[3] - 1) // chunking.piece + 1, fill, blank)
    return jax.tree.map(lambda whole: lax.collapse(whole, 0, 2), chunk)


@compiled("settings")
def _draw_settings(
    stream: Stream, epoch: Array, words: Array, settings: _settings.Settings
) -> dict[str, Array]:
    steps = _terms(words, _bits.counters((_STEPS,)))
    return _settings.draw_settings(stream._epoch_seed(epoch), settings, steps)

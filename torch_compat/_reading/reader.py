"""Reading a stream into NumPy arrays, a chunk at a time."""

import functools
from typing import Any

import jax
import numpy as np

from jaxsample._interop import (
    MAX_EPOCH,
    Chunking,
    Kernel,
    PreparedEpoch,
    Settings,
    finish_chunk,
    in_series,
    indices_kernel,
    prepare_epoch,
    seeds_kernel,
    settings_of_steps,
    start_chunk,
    with_seed,
)
from jaxsample.streams import Stream
from torch_compat._bridge.runtime import on_private_cpu


class Reader:
    """One rank's view of one pass: every `stride`-th position of an epoch.

    Past the epoch's end a finite pass wraps round, which is its padding. An endless pass goes on
    through the stream's epochs, and its own `epoch` chooses an unrelated series of those.
    """

    def __init__(
        self, stream: Stream, seed: int, epoch: int, stride: int, endless: bool, chunking: Chunking
    ) -> None:
        self._host_stream, self._length = with_seed(stream, seed), stream.length
        self._stride, self.is_endless, self._chunking = stride, endless, chunking
        self._series, self._epoch = (epoch, 0) if endless else (0, epoch)
        self._prepared: dict[int, PreparedEpoch] = {}  # the latest epoch only
        self._ahead: dict[tuple[Kernel, int], Any] = {}

    @functools.cached_property
    def _stream(self) -> Stream:
        with on_private_cpu():
            return jax.device_put(in_series(self._host_stream, self._series))

    def positions(self, first: int, count: int) -> np.ndarray:
        positions = np.arange(first, first + count * self._stride, self._stride)
        return positions if positions[-1] < self._length else positions % self._length

    def indices(self, first: int, count: int) -> np.ndarray:
        return self.read(indices_kernel, first, count)

    def seeds(self, first: int, count: int) -> np.ndarray:
        return self.read(seeds_kernel, first, count)

    def settings(self, settings: Settings, first: int, count: int) -> dict[str, list]:
        """The values for `count` steps in a row."""
        with on_private_cpu():
            drawn = settings_of_steps(
                self._stream, self._epoch, range(first, first + count), settings
            )
        return {name: values.tolist() for name, values in drawn.items()}

    def read(self, kernel: Kernel, first: int, count: int, data: Any = None) -> np.ndarray:
        """What `kernel` makes of `data`, or else the stream, at `count` positions from `first`."""
        data, parts = self._stream if data is None else data, []
        while count:
            cycle, position = divmod(first, self._length)
            rest_of_epoch = range(position, self._length, self._stride)
            positions = rest_of_epoch[: min(count, self._chunking.size)]
            following = rest_of_epoch[len(positions) :][: self._chunking.size]
            with on_private_cpu():
                epoch = self._prepare(cycle if self.is_endless else self._epoch)
                chunk = self._ahead.pop((kernel, first), None)
                if chunk is None:
                    chunk = start_chunk(kernel, data, epoch, positions, self._chunking)
                first += len(positions) * self._stride
                if following and not self._chunking.is_live:
                    # XLA works on the next chunk while Python hands this one out.
                    ahead = start_chunk(kernel, data, epoch, following, self._chunking)
                    self._ahead[kernel, first] = ahead
            parts.append(finish_chunk(chunk, len(positions)))
            count -= len(positions)
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _prepare(self, epoch: int) -> PreparedEpoch:
        if epoch > MAX_EPOCH:
            raise OverflowError(f"an endless stream ends after {MAX_EPOCH + 1} epochs")
        if epoch not in self._prepared:
            self._prepared = {epoch: prepare_epoch(self._stream, np.uint32(epoch))}
        return self._prepared[epoch]

"""Reading a stream into NumPy arrays.

A *kernel* is a JAX function that gives a result, such as an index or a seed, for each position of
an epoch. A *chunk* is the set of positions that one compiled call to a kernel computes.
"""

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
    indices_kernel,
    prepare_epoch,
    seeds_kernel,
    settings_of_steps,
    start_chunk,
    with_seed,
    with_series_seed,
)
from jaxsample.streams import Stream
from torch_compat._bridge.runtime import on_private_cpu


class Reader:
    """Reads every `stride`-th position of a stream, for one rank in one pass.

    Past the end of the epoch, a finite pass wraps round to its start, which is how shards are
    padded. An endless pass instead continues through the stream's epochs 0, 1, 2 and so on. Its
    `epoch` argument selects a *series*: a derived seed, which gives unrelated orders for them all.
    """

    def __init__(
        self, stream: Stream, seed: int, epoch: int, stride: int, endless: bool, chunking: Chunking
    ) -> None:
        self._host_stream, self._length = with_seed(stream, seed), stream.length
        self._stride, self.is_endless, self._chunking = stride, endless, chunking
        self._series, self._epoch = (epoch, 0) if endless else (0, epoch)
        self._prepared: dict[int, PreparedEpoch] = {}  # This caches only the latest epoch.
        # Chunks that were started early, by their kernel and first position.
        self._prefetched: dict[tuple[Kernel, int], Any] = {}

    @functools.cached_property
    def _stream(self) -> Stream:
        """The stream on the private CPU device. It is made lazily, as `positions` needs no JAX."""
        with on_private_cpu():
            stream = with_series_seed(self._host_stream, self._series)
            # Passing a scalar to every call is quicker than putting it on the device once.
            return jax.tree.map(lambda x: jax.device_put(x) if np.ndim(x) else x, stream)

    def positions(self, first: int, count: int) -> np.ndarray:
        """Return `count` positions from `first` on, wrapping round at the end of the epoch."""
        positions = np.arange(first, first + count * self._stride, self._stride)
        return positions if positions[-1] < self._length else positions % self._length

    def indices(self, first: int, count: int) -> np.ndarray:
        return self.read(indices_kernel, first, count)

    def seeds(self, first: int, count: int) -> np.ndarray:
        return self.read(seeds_kernel, first, count)

    def settings(self, settings: Settings, first: int, count: int) -> dict[str, list]:
        """Return each setting's values for the `count` steps from step `first` on."""
        with on_private_cpu():
            drawn = settings_of_steps(
                self._stream, self._epoch, range(first, first + count), settings
            )
        return {name: values.tolist() for name, values in drawn.items()}

    def read(self, kernel: Kernel, first: int, count: int, data: Any = None) -> np.ndarray:
        """Return the results of `kernel` at `count` positions from `first` on.

        `data` is the pytree that the kernel reads, which by default is the stream.
        """
        data = self._stream if data is None else data
        parts = []
        while count:
            whole_epochs, position = divmod(first, self._length)
            rest_of_epoch = range(position, self._length, self._stride)
            positions = rest_of_epoch[: min(count, self._chunking.size)]
            next_positions = rest_of_epoch[len(positions) :][: self._chunking.size]
            with on_private_cpu():
                epoch = self._prepared_epoch(whole_epochs if self.is_endless else self._epoch)
                chunk = self._prefetched.pop((kernel, first), None)
                if chunk is None:
                    chunk = start_chunk(kernel, data, epoch, positions, self._chunking)
                first += len(positions) * self._stride
                if next_positions and not self._chunking.data_can_change:
                    # XLA works on the next chunk while Python hands this one out.
                    next_chunk = start_chunk(kernel, data, epoch, next_positions, self._chunking)
                    self._prefetched[kernel, first] = next_chunk
            parts.append(finish_chunk(chunk, len(positions)))
            count -= len(positions)
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _prepared_epoch(self, epoch: int) -> PreparedEpoch:
        if epoch > MAX_EPOCH:
            raise OverflowError(f"an endless stream ends after {MAX_EPOCH + 1} epochs")
        if epoch not in self._prepared:
            self._prepared = {epoch: prepare_epoch(self._stream, np.uint32(epoch))}
        return self._prepared[epoch]

"""Converts a training step and a rank into the epoch and the positions that they read.

A slot is one entry of a batch. Within a step, slot i of rank r reads the position at the offset
`i * num_replicas + r`, so the order of a stream does not depend on how it is batched.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax

from jaxsample._src.backend.indexing import MAX_ITEMS, counters, in_range
from jaxsample._src.backend.uint32_ops import as_word
from jaxsample._src.inputs.arguments import read_count, read_flag
from jaxsample._src.inputs.arrays import require_integer
from jaxsample._src.numerics import uint64
from jaxsample._src.numerics.uint64 import Wide


class BatchLayout(NamedTuple):
    """The static arguments of `Stream.batch`, which say how an epoch is cut into steps."""

    batch_size: int
    replicas: int
    drop_last: bool
    endless: bool

    @classmethod
    def read(
        cls, batch_size: int, replicas: int | None, drop_last: bool = False, endless: bool = False
    ) -> "BatchLayout":
        replicas = 1 if replicas is None else read_count(replicas, "num_replicas", 1)
        batch_size = read_count(batch_size, "batch_size", 1, MAX_ITEMS // replicas)
        flags = read_flag(drop_last, "drop_last"), read_flag(endless, "endless")
        return cls(batch_size, replicas, *flags)

    @property
    def global_batch_size(self) -> int:
        """The number of positions that all ranks together read in one step."""
        return self.batch_size * self.replicas


class StepAndRank(NamedTuple):
    """The arguments of `Stream.batch` that may be traced. They say which batch is wanted."""

    number: Array | np.uint32
    rank: Any  # an Array, or an np.int32 if it is concrete; None for all ranks

    @classmethod
    def read(
        cls, number: Array | int, replicas: int | None, rank: Array | int | None
    ) -> "StepAndRank":
        """Check host integers and a concrete rank here. `find_slots` checks the other values."""
        step = (
            number
            if isinstance(number, Array)
            else np.uint32(read_count(number, "step", 0, 2**32 - 1))
        )
        if replicas is None:
            if rank is not None:
                raise TypeError("rank needs num_replicas")
            return cls(step, rank=np.int32(0))
        if rank is None or isinstance(rank, jax.core.Tracer):
            return cls(step, rank)
        return cls(step, np.int32(read_count(rank, "rank", 0, replicas - 1)))


class Slots(NamedTuple):
    """Where in the stream each slot of one step reads.

    Attributes:
        epoch: The step's epoch. An endless run counts as the single epoch 0.
        step_in_epoch: The step's number within that epoch.
        wraps: For each slot, how many times it has gone past the end of the epoch. In an endless
            run this is the epoch that the slot reads. Otherwise a slot that wraps is padding.
        position: For each slot, its position in the epoch after wrapping.
        is_valid: False for a step or rank that was given as an array and is out of range.
    """

    epoch: Array
    step_in_epoch: Wide
    wraps: Wide
    position: Wide
    is_valid: Array


def find_slots(step: StepAndRank, layout: BatchLayout, length: Wide) -> Slots:
    """The slots of a step: `[batch_size]` for one rank, or `[replicas, batch_size]` for all."""
    require_integer(step.number, "step")
    if step.rank is not None:
        require_integer(step.rank, "rank")
    ranks = lax.iota(np.int32, layout.replicas)[:, None] if step.rank is None else step.rank
    slot_numbers = counters((*ranks.shape[1:], layout.batch_size))
    offsets = uint64.from_word(slot_numbers * layout.replicas + as_word(ranks))
    epoch, step_in_epoch = _epoch_and_step(step.number, length, layout)
    step_start = uint64.multiply_by_word(step_in_epoch, layout.global_batch_size)
    wraps, position = uint64.divide(uint64.add(step_start, offsets), length)
    fits_uint32 = (step.number >= 0) & (step.number == as_word(step.number))
    is_valid = fits_uint32 & in_range(ranks, layout.replicas)
    return Slots(epoch, step_in_epoch, wraps, position, is_valid)


def _epoch_and_step(
    step: Array | np.uint32, length: Wide, layout: BatchLayout
) -> tuple[Array, Wide]:
    """The epoch of a step, and its number within that epoch. An endless run is all epoch 0."""
    if layout.endless:
        return as_word(0), uint64.from_word(step)
    per_step = uint64.from_word(layout.global_batch_size)
    round_up = uint64.from_word(0 if layout.drop_last else layout.global_batch_size - 1)
    steps, _ = uint64.divide(uint64.add(length, round_up), per_step)
    # With `drop_last`, a short epoch would have no steps, and the next line would divide by zero.
    steps = uint64.where(uint64.less(length, per_step), uint64.from_word(1), steps)
    epoch, step_in_epoch = uint64.divide(uint64.from_word(step), steps)
    return epoch.low, step_in_epoch

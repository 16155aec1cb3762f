"""From a training step and a rank to positions in an epoch."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax

from jaxsample._src.backend.indexing import MAX_ITEMS, counters, in_range
from jaxsample._src.backend.word_ops import as_word
from jaxsample._src.inputs.arguments import read_count, read_flag
from jaxsample._src.inputs.arrays import require_integer
from jaxsample._src.numerics import uint64
from jaxsample._src.numerics.uint64 import Wide


class BatchLayout(NamedTuple):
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
    def span(self) -> int:
        return self.batch_size * self.replicas


class Step(NamedTuple):
    number: Any
    rank: Any  # None for all ranks

    @classmethod
    def read(cls, number: Any, replicas: int | None, rank: Any) -> "Step":
        if not isinstance(number, Array):
            number = np.uint32(read_count(number, "step", 0, 2**32 - 1))
        if replicas is None:
            if rank is not None:
                raise TypeError("rank needs num_replicas")
            return cls(number, np.int32(0))
        if rank is not None and not isinstance(rank, jax.core.Tracer):
            rank = np.int32(read_count(rank, "rank", 0, replicas - 1))
        return cls(number, rank)


class Slots(NamedTuple):
    """What each slot of a step's batches reads."""

    epoch: Array
    step_in_epoch: Wide
    laps: Wide  # how often the slot has run past the epoch's end
    position: Wide
    is_real: Array  # False for a traced step or rank that is out of range


def find_slots(step: Step, layout: BatchLayout, length: Wide) -> Slots:
    require_integer(step.number, "step")
    if step.rank is not None:
        require_integer(step.rank, "rank")
    ranks = lax.iota(np.int32, layout.replicas)[:, None] if step.rank is None else step.rank
    rounds = counters((*ranks.shape[1:], layout.batch_size))
    offsets = uint64.from_word(rounds * layout.replicas + as_word(ranks))
    epoch, step_in_epoch = _split(step.number, length, layout)
    laps, position = uint64.divide(
        uint64.add(uint64.multiply_by_word(step_in_epoch, layout.span), offsets), length
    )
    fits = (step.number >= 0) & (step.number == as_word(step.number))
    return Slots(epoch, step_in_epoch, laps, position, fits & in_range(ranks, layout.replicas))


def _split(step: Array, length: Wide, layout: BatchLayout) -> tuple[Array, Wide]:
    """The epoch, and the step within it. An endless run is all one epoch."""
    if layout.endless:
        return as_word(0), uint64.from_word(step)
    span, spare = (
        uint64.from_word(layout.span),
        uint64.from_word(0 if layout.drop_last else layout.span - 1),
    )
    steps, _ = uint64.divide(uint64.add(length, spare), span)
    steps = uint64.where(uint64.less(length, span), uint64.from_word(1), steps)
    epoch, step_in_epoch = uint64.divide(uint64.from_word(step), steps)
    return epoch.low, step_in_epoch

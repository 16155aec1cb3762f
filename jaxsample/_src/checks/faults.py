"""What can be wrong with values, and how compiled code reports it in one scalar."""

import dataclasses
import enum
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

BAD_INDEX = np.int32(np.iinfo(np.int32).max)
"""What a bad row gives with `check=False`. Unlike -1, it cannot wrap round to a real item."""


class Fault(enum.IntEnum):
    """What can be wrong with values. Of several, the highest is reported."""

    NONE = 0
    PARTIAL_SUPPORT = enum.auto()
    NOT_DISTINCT = enum.auto()
    DEAD_DRAW = enum.auto()
    TOO_MANY_DISTINCT = enum.auto()
    TOO_FEW = enum.auto()
    DEAD_END = enum.auto()
    ZERO_WEIGHTS = enum.auto()
    MASKED_LOGITS = enum.auto()
    NEGATIVE_WEIGHT = enum.auto()
    INFINITE_WEIGHT = enum.auto()
    INFINITE_LOGIT = enum.auto()
    NAN_WEIGHT = enum.auto()
    NAN_LOGIT = enum.auto()
    MISMATCHED_DATA = enum.auto()
    NO_WINDOW = enum.auto()
    LENGTH_RANGE = enum.auto()
    INDEX_RANGE = enum.auto()
    ACTION_RANGE = enum.auto()
    STATE_RANGE = enum.auto()
    COUNT_RANGE = enum.auto()


MESSAGES = {
    Fault.PARTIAL_SUPPORT: "exact needs the whole support, but the sample leaves some of it out",
    Fault.NOT_DISTINCT: (
        "log_probs and log_rest do not add up to 1: the values are not distinct, or a search "
        "dropped dead ends"
    ),
    Fault.DEAD_DRAW: "a draw ran into a dead end, so an estimate would be biased",
    Fault.TOO_MANY_DISTINCT: "there are more distinct values than size",
    Fault.TOO_FEW: "too few non-zero weights to draw without replacement",
    Fault.DEAD_END: "every beam has reached a dead end, where the logits are all -inf",
    Fault.ZERO_WEIGHTS: "weights are all zero",
    Fault.MASKED_LOGITS: "logits are all -inf",
    Fault.NEGATIVE_WEIGHT: "a weight is negative",
    Fault.INFINITE_WEIGHT: "a weight is infinite",
    Fault.INFINITE_LOGIT: "a logit is +inf",
    Fault.NAN_WEIGHT: "a weight is NaN",
    Fault.NAN_LOGIT: "a logit is NaN",
    Fault.MISMATCHED_DATA: "data, lengths, starts and segments do not belong together",
    Fault.NO_WINDOW: "no episode can be drawn: each is empty, too short, or has zero weight",
    Fault.LENGTH_RANGE: "an episode's length is out of range",
    Fault.INDEX_RANGE: "an index is out of range",
    Fault.ACTION_RANGE: "an action is out of range",
    Fault.STATE_RANGE: "a state is out of range",
    Fault.COUNT_RANGE: "the number of items is too small for the draw, or past 2**31 - 1",
}

_INDEX_FAULTS = Fault.INDEX_RANGE, Fault.ACTION_RANGE, Fault.STATE_RANGE, Fault.LENGTH_RANGE
_PLACE_BITS = 26  # leaves five for the code, and the sign
_LAST_PLACE = 2**_PLACE_BITS - 1


def fault_where(condition: ArrayLike, fault: Fault, otherwise: ArrayLike = 0) -> Array:
    """Elementwise fault codes."""
    return jnp.where(condition, np.int32(fault), otherwise)


class FromRows(NamedTuple):
    """Fault codes that belong to these flat rows of a table, whose rows have this shape."""

    codes: Array
    rows: Array
    shape: tuple[int, ...]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Report:
    """The worst fault in some arrays of codes, and the first place at which it lies.

    The code is in the upper bits and the place counts down in the lower ones, so one maximum finds
    both. Places are numbered on through the arrays, whose shapes these are.
    """

    packed: Array | int
    shapes: tuple[tuple[int, ...], ...] = dataclasses.field(metadata={"static": True})
    preposition: str = dataclasses.field(metadata={"static": True})

    @property
    def is_clean(self) -> Array:
        return jnp.equal(self.packed, 0)

    def read(self) -> tuple[Fault, str]:
        """On the host: the fault, and words for its place."""
        code, countdown = divmod(np.asarray(self.packed).item(), 2**_PLACE_BITS)
        place = _LAST_PLACE - countdown
        preposition = "at position" if code in _INDEX_FAULTS else self.preposition
        for shape in self.shapes if countdown and preposition else ():
            if place < math.prod(shape):
                return Fault(code), describe_place(preposition, unravel(place, shape))
            place -= math.prod(shape)
        return Fault(code), ""


def report_worst(*faults: Array | FromRows, preposition: str = "in row") -> Report:
    """One report for any number of arrays of codes. Without a preposition it names no place."""
    peaks, first = [], 0
    for part in faults:
        count = math.prod(part.shape)
        codes, places = part[:2] if isinstance(part, FromRows) else (part, _places(part.shape))
        offset = jax.core.min_dim(first, _LAST_PLACE)
        countdown = jnp.maximum(_LAST_PLACE - offset - places.clip(0, _LAST_PLACE), 0)
        packed = jnp.where(codes != 0, codes << _PLACE_BITS | countdown, 0).astype(np.int32)
        # Positive floats rise as their bits do, and XLA on a CPU reduces them far faster.
        peaks.append(lax.bitcast_convert_type(packed, np.float32).max(initial=0))
        first += count
    packed = lax.bitcast_convert_type(functools.reduce(jnp.maximum, peaks), np.int32)
    return Report(packed, tuple(part.shape for part in faults), preposition)


def _places(shape: tuple[int, ...]) -> Array:
    return lax.iota(np.uint32, math.prod(shape)).reshape(shape).clip(max=_LAST_PLACE).astype("i4")


def unravel(place: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(int(i) for i in np.unravel_index(place, shape))


def first_place(mask: np.ndarray) -> tuple[int, ...]:
    return unravel(int(np.argmax(mask)), mask.shape)


def describe_place(preposition: str, place: tuple[int, ...]) -> str:
    return f" {preposition} {place[0] if len(place) == 1 else place}" if place else ""


def advice_for(fault: Fault, skips_with: str, is_in_lane: bool) -> str:
    if fault == Fault.DEAD_END:
        return ". Keep more beams, or pass check=False and read the mask"
    is_empty = fault in (Fault.ZERO_WEIGHTS, Fault.MASKED_LOGITS)
    if skips_with and (is_in_lane or (is_empty and skips_with == "where=")):
        return f". To skip what is finished or masked out, pass {skips_with}"
    return ""

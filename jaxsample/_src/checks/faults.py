"""The kinds of bad value, and how compiled code reports the worst one in a single scalar.

A fault is the code for one kind of bad value. Compiled code computes arrays of faults, such as one
for each row, in which 0 means that nothing is wrong. `report_worst` reduces them to a `Report`,
which the host can turn into an error message.
"""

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
"""The index that a bad row gives with `check=False`. Unlike -1, it cannot wrap to a real item."""


class Fault(enum.IntEnum):
    """A kind of bad value, described in `MESSAGES`. Of several faults, the highest is reported."""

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

# These faults lie in an array of integers, so their place is called a position rather than a row.
_INDEX_FAULTS = Fault.INDEX_RANGE, Fault.ACTION_RANGE, Fault.STATE_RANGE, Fault.LENGTH_RANGE
_PLACE_BITS = 26  # Of an int32, this leaves five bits for the fault and one for the sign.
_LAST_PLACE = 2**_PLACE_BITS - 1


def fault_where(condition: ArrayLike, fault: Fault, otherwise: ArrayLike = 0) -> Array:
    """Return the code of `fault` where `condition` holds, and the codes `otherwise` elsewhere."""
    return jnp.where(condition, np.int32(fault), otherwise)


class RowFaults(NamedTuple):
    """Faults that were found in selected rows of a table, and are to be reported by those rows.

    Attributes:
        codes: The faults.
        rows: For each fault, the flat index of its row in the table.
        shape: The shape of the table's batch axes, which `rows` indexes.
    """

    codes: Array
    rows: Array
    shape: tuple[int, ...]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Report:
    """The worst fault in some arrays of faults, and the first place at which it occurs.

    A place is a flat index into all the arrays, as if they were raveled and concatenated.

    Attributes:
        packed: An int32 that is 0 if there is no fault. Otherwise its high bits hold the fault, and
            its low bits hold the countdown `_LAST_PLACE - place`. So the maximum of such numbers
            has the worst fault and its first place. A countdown of 0 means that the place is too
            large to record.
        shapes: The shapes of the arrays, which turn a place back into an index into one of them.
        preposition: The words before that index in a message, such as "in row". If it is empty,
            the message gives no index, except for a fault in `_INDEX_FAULTS`.
    """

    packed: Array | int
    shapes: tuple[tuple[int, ...], ...] = dataclasses.field(metadata={"static": True})
    preposition: str = dataclasses.field(metadata={"static": True})

    @property
    def is_clean(self) -> Array:
        return jnp.equal(self.packed, 0)

    def read(self) -> tuple[Fault, str]:
        """Return the fault of a concrete report, and text such as " in row 2", or ""."""
        code, countdown = divmod(np.asarray(self.packed).item(), 2**_PLACE_BITS)
        place = _LAST_PLACE - countdown
        preposition = "at position" if code in _INDEX_FAULTS else self.preposition
        if not (countdown and preposition):
            return Fault(code), ""
        for shape in self.shapes:
            if place < math.prod(shape):
                return Fault(code), describe_index(preposition, unravel(place, shape))
            place -= math.prod(shape)
        return Fault(code), ""


def report_worst(*faults: Array | RowFaults, preposition: str = "in row") -> Report:
    """Reduce any number of arrays of faults to one `Report`, which explains `preposition`."""
    maxima, places_before = [], 0
    for part in faults:
        count = math.prod(part.shape)
        codes, places = part[:2] if isinstance(part, RowFaults) else (part, _places(part.shape))
        offset = jax.core.min_dim(places_before, _LAST_PLACE)  # The sizes may be symbolic.
        countdown = jnp.maximum(_LAST_PLACE - offset - places.clip(0, _LAST_PLACE), 0)
        packed = jnp.where(codes != 0, (codes << _PLACE_BITS) | countdown, 0).astype(np.int32)
        maxima.append(worst_packed(packed))
        places_before += count
    packed = functools.reduce(jnp.maximum, maxima)
    return Report(packed, tuple(part.shape for part in faults), preposition)


def worst_packed(packed: Array) -> Array:
    """Return the maximum of some `Report.packed` values, or 0 if there are none."""
    if not packed.ndim:
        return packed
    # Positive floats are ordered as their bits are, and XLA on a CPU finds the maximum of floats
    # far faster than that of integers. Faults from 1 to 30 give normal, finite floats.
    worst = lax.bitcast_convert_type(packed, np.float32).max(initial=0)
    return lax.bitcast_convert_type(worst, np.int32)


def _places(shape: tuple[int, ...]) -> Array:
    """Return the flat index of each element of `shape`, capped at `_LAST_PLACE`."""
    return lax.iota(np.uint32, math.prod(shape)).reshape(shape).clip(max=_LAST_PLACE).astype("i4")


def unravel(place: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    """`np.unravel_index` with Python integers, which print plainly in a message."""
    return tuple(int(i) for i in np.unravel_index(place, shape))


def first_true_index(mask: np.ndarray) -> tuple[int, ...]:
    """Return the index of the first True in `mask`."""
    return unravel(int(np.argmax(mask)), mask.shape)


def describe_index(preposition: str, place: tuple[int, ...]) -> str:
    """Return text such as " in row 2" or " at index (2, 1)", or "" for the index of a scalar."""
    return f" {preposition} {place[0] if len(place) == 1 else place}" if place else ""


def advice_for(fault: Fault, skips_with: str, is_in_lane: bool) -> str:
    """Return the sentence of advice that ends the message for `fault`, or "" if there is none.

    `skips_with` names the argument that skips unused rows or lanes. It is suggested for a fault
    under `vmap`, where the lane may have finished. `where=` is also suggested for an empty row.
    """
    if fault == Fault.DEAD_END:
        return ". Keep more beams, or pass check=False and read the mask"
    is_empty = fault in (Fault.ZERO_WEIGHTS, Fault.MASKED_LOGITS)
    if skips_with and (is_in_lane or (is_empty and skips_with == "where=")):
        return f". To skip what is finished or masked out, pass {skips_with}"
    return ""

"""Writing, reading and checking the saved state of a pass. docs/state.md has the format.

A state is a dict of plain Python values, with a version and a checksum. Some of its fields are a
`Checkpoint`, which says where to resume. The others are a *description* of the sampler and its
data, which must match the sampler that loads the state.
"""

import hashlib
import json
import re
import zlib
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from torch_compat._sampler_state.epochs import Position

VERSION = 3
State = dict[str, Any]

# The fields that every version has, with their types.
_COMMON_FIELDS: dict[str, type] = dict.fromkeys(
    ["version", "seed", "epoch", "consumed", "checksum"], int
)
# The fields that each version added, with the values that they have in earlier states.
_ADDED_FIELDS: dict[int, State] = {
    2: {"repeat": 0, "epoch_is_set": False, "generator": {}},
    3: {"order_version": 1},
}


class Checkpoint(NamedTuple):
    """What a state holds, besides the fields that describe the sampler.

    The field names are keys of the state, except that `position` is stored as its own fields.
    """

    seed: int
    position: Position
    epoch_is_set: bool
    generator: dict[str, Any]


def write(checkpoint: Checkpoint, description: State) -> State:
    """Return a state of the current version, with its checksum."""
    fields = checkpoint._asdict() | checkpoint.position._asdict()
    del fields["position"]
    state = {"version": VERSION, **description, **fields}
    return state | {"checksum": _checksum(state)}


def read(state: State) -> Checkpoint:
    """Return the checkpoint in a state of any version. Call `verify` before acting on it."""
    if not isinstance(state, Mapping):
        raise ValueError(f"a sampler state is a dict, got {type(state).__name__}")
    if (version := state.get("version", VERSION)) not in range(1, VERSION + 1):
        raise ValueError(f"the state has version {version!r}, but the newest known is {VERSION}")
    _require_fields(state, _field_types(version))
    fields = dict(state)
    for later in range(version + 1, VERSION + 1):
        fields |= _ADDED_FIELDS[later]
    position = Position(*(fields[name] for name in Position._fields))
    return Checkpoint(fields["seed"], position, fields["epoch_is_set"], fields["generator"])


def verify(state: State, description: State, may_differ: Collection[str]) -> None:
    """Raise a `ValueError` if the state is damaged, or is from a differently configured sampler.

    Args:
        state: A state that `read` has accepted.
        description: The fields that describe the sampler that is loading it.
        may_differ: The names of those fields whose values need not match.
    """
    for name, value in description.items():
        if name in state and name not in may_differ and state[name] != value:
            raise ValueError(
                f"the state has {name} {state[name]!r}, but this sampler has {value!r}. A pass "
                "goes on only with what it began with; to go on with anything else, use seek"
            )
    types = {name: type(value) for name, value in description.items()} | _field_types(
        state["version"]
    )
    _require_fields(state, types)
    if state["checksum"] != _checksum({name: state[name] for name in types if name != "checksum"}):
        raise ValueError("the state is damaged: its checksum does not match its values")


def digest(values: Any) -> str:
    """Return a short hash of an array's values, the same for any dtype, device or release."""
    if getattr(values, "dtype", None) == np.dtype(object):
        data = json.dumps(values.tolist(), default=_json_stand_in).encode()
    else:
        data = (np.ascontiguousarray(values, "<f8") + 0.0).data  # Adding 0 turns -0 into 0.
    return hashlib.sha256(data).hexdigest()[:16]


def _json_stand_in(key: object) -> object:
    """Return a stand-in for a dataset key that JSON cannot encode."""
    if hasattr(key, "tolist"):
        return key.tolist()
    return re.sub(" at 0x[0-9a-fA-F]+", "", repr(key))  # An address differs between processes.


def _field_types(version: int) -> dict[str, type]:
    """Return the type of each field that every state of this version has."""
    added = (field for earlier in range(2, version + 1) for field in _ADDED_FIELDS[earlier].items())
    return _COMMON_FIELDS | {name: type(value) for name, value in added}


def _require_fields(state: State, types: dict[str, type]) -> None:
    for name, kind in types.items():
        if name not in state:
            raise ValueError(f"the state is damaged: {name} is missing")
        if type(state[name]) is not kind:
            raise ValueError(f"the state is damaged: {name} is not of type {kind.__name__}")


def _checksum(state: State) -> int:
    return zlib.crc32(json.dumps(state, sort_keys=True).encode())

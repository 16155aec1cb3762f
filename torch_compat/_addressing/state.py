"""The saved state of a pass: small, plain, versioned and checked. docs/state.md has the format."""

import hashlib
import json
import re
import zlib
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from torch_compat._addressing.epochs import Position

VERSION = 3
State = dict[str, Any]

_COMMON: dict[str, type] = dict.fromkeys(["version", "seed", "epoch", "consumed", "checksum"], int)
# The fields that each version added, with the values that they have in earlier states.
_ADDED: dict[int, State] = {
    2: {"repeat": 0, "epoch_is_set": False, "generator": {}},
    3: {"order_version": 1},
}


class Checkpoint(NamedTuple):
    """What a state holds, besides the fields that describe the sampler."""

    seed: int
    position: Position
    epoch_is_set: bool
    generator: dict[str, Any]


def write(checkpoint: Checkpoint, description: State) -> State:
    fields = checkpoint._asdict() | checkpoint.position._asdict()
    del fields["position"]
    state = {"version": VERSION, **description, **fields}
    return state | {"checksum": _checksum(state)}


def read(state: State) -> Checkpoint:
    """The checkpoint in a state of any version. Call `verify` before acting on it."""
    if not isinstance(state, Mapping):
        raise ValueError(f"a sampler state is a dict, got {type(state).__name__}")
    if (version := state.get("version", VERSION)) not in range(1, VERSION + 1):
        raise ValueError(f"the state has version {version!r}, but the newest known is {VERSION}")
    _require(state, _types_in(version))
    fields = dict(state)
    for later in range(version + 1, VERSION + 1):
        fields |= _ADDED[later]
    position = Position(*(fields[name] for name in Position._fields))
    return Checkpoint(fields["seed"], position, fields["epoch_is_set"], fields["generator"])


def verify(state: State, description: State, may_differ: Collection[str]) -> None:
    """Refuse a state that is damaged, or that another configuration saved."""
    for name, value in description.items():
        if name in state and name not in may_differ and state[name] != value:
            raise ValueError(
                f"the state has {name} {state[name]!r}, but this sampler has {value!r}. A pass "
                "goes on only with what it began with; to go on with anything else, use seek"
            )
    types = {name: type(value) for name, value in description.items()} | _types_in(state["version"])
    _require(state, types)
    if state["checksum"] != _checksum({name: state[name] for name in types if name != "checksum"}):
        raise ValueError("the state is damaged: its checksum does not match its values")


def digest(values: Any) -> str:
    """A short name for an array's values that no dtype, device or release changes."""
    if getattr(values, "dtype", None) == np.dtype(object):
        data = json.dumps(values.tolist(), default=_plain_form).encode()
    else:
        data = (np.ascontiguousarray(values, "<f8") + 0.0).data  # the sum turns -0 into 0
    return hashlib.sha256(data).hexdigest()[:16]


def _plain_form(key: Any) -> Any:
    if hasattr(key, "tolist"):
        return key.tolist()
    return re.sub(" at 0x[0-9a-fA-F]+", "", repr(key))  # an address differs between processes


def _types_in(version: int) -> dict[str, type]:
    added = (field for earlier in range(2, version + 1) for field in _ADDED[earlier].items())
    return _COMMON | {name: type(value) for name, value in added}


def _require(state: State, types: dict[str, type]) -> None:
    for name, kind in types.items():
        if name not in state:
            raise ValueError(f"the state is damaged: {name} is missing")
        if type(state[name]) is not kind:
            raise ValueError(f"the state is damaged: {name} is not of type {kind.__name__}")


def _checksum(state: State) -> int:
    return zlib.crc32(json.dumps(state, sort_keys=True).encode())

"""The saved state of a pass: small, plain, versioned and checked."""

import hashlib
import json
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

VERSION = 1
State = dict[str, Any]


def digest(values: Any) -> str:
    """A short name for an array's values that no dtype, device or release changes."""
    array = np.ascontiguousarray(values, "<f8") + 0.0  # the sum turns -0 into 0
    return hashlib.sha256(array.data).hexdigest()[:16]


def seal(fields: State) -> State:
    state = {"version": VERSION, **fields}
    return state | {"checksum": _checksum(state)}


def verify(state: Any, own: State, configuration: State) -> None:
    """Refuse a state that is damaged or from another configuration. `own` shows its fields."""
    if not isinstance(state, Mapping):
        raise ValueError(f"a sampler state is a dict, got {type(state).__name__}")
    for name, value in {"version": VERSION, **configuration}.items():
        if name in state and state[name] != value:
            raise ValueError(
                f"the state has {name} {state[name]!r}, but this sampler has {value!r}"
            )
    for name, value in own.items():
        if name not in state:
            raise ValueError(f"the state is damaged: {name} is missing")
        if type(state[name]) is not type(value):
            raise ValueError(f"the state is damaged: {name} is not of type {type(value).__name__}")
    if state["checksum"] != _checksum({name: state[name] for name in own if name != "checksum"}):
        raise ValueError("the state is damaged: its checksum does not match its values")


def _checksum(state: State) -> int:
    return zlib.crc32(json.dumps(state, sort_keys=True).encode())

"""Promise 5: states that a release has written open in every later one."""

import json

import pytest

import torch_compat as tc
from tests.bridge.samplers import SAMPLERS
from tests.programs import ROOT

MAKERS = SAMPLERS | {
    "distributed": lambda: tc.DistributedSampler(range(53), 2, 1),
    "segments": lambda: tc.SegmentSampler([5, 0, 7], 3, seed=0),
}
SAVED = json.loads((ROOT / "tests/data/states_v1.json").read_text())


@pytest.mark.parametrize("name", SAVED)
def test_version_1_opens_whole(name):
    iterator = iter(MAKERS[name]())
    iterator.load_state_dict(SAVED[name]["state"])
    assert iterator.state_dict() == SAVED[name]["state"]
    # Weighted draws promise their distribution across releases, and not their values.
    for expected in SAVED[name].get("next", []):
        assert next(iterator) == expected

"""States that a release has written open in every later one."""

import json

import numpy as np
import pytest
import torch

import torch_compat as tc
from tests.support.programs import ROOT
from tests.torch_compat.samplers.each_sampler import SAMPLERS, order

MAKERS = SAMPLERS | {
    "distributed": lambda: tc.DistributedSampler(range(53), 2, 1),
    "segments": lambda: tc.SegmentSampler([5, 0, 7], 3, seed=0),
}
SAVED = json.loads((ROOT / "tests/data/states_v1.json").read_text())

# An epoch that shows each item once must go on in the order in which it was saved.
GOES_ON_WITH = {
    "distinct": [39, 16, 23, 59, 43, 33],
    "balanced": [37, 2, 42, 39, 34, 5],
    "class batches": [[3, 38, 18, 39, 14, 4], [5, 10, 20, 26, 1, 21]],
    "mixture": [51, 34, 7, 35, 6, 27],
    "buckets": [[69, 47], [87, 82]],
}


def holds_all_of(old, new):
    return all(new[name] == old[name] for name in old.keys() - {"version", "checksum"})


@pytest.mark.parametrize("name", SAVED)
@pytest.mark.sweep
def test_version_1_opens_whole(name):
    iterator = iter(MAKERS[name]())
    iterator.load_state_dict(SAVED[name]["state"])
    assert holds_all_of(SAVED[name]["state"], iterator.state_dict())
    # Independent weighted draws promise their distribution across releases, and not their values.
    for expected in SAVED[name].get("next", GOES_ON_WITH.get(name, [])):
        assert next(iterator) == expected


def generator():
    return torch.Generator().manual_seed(5)


SEEDINGS = {
    "unseeded": lambda: tc.RandomSampler(range(53)),
    "generator": lambda: tc.SubsetRandomSampler(range(100, 153), generator()),
    "generator, sharded": lambda: tc.RandomSampler(range(53), generator=generator()).shard(2, 1),
    "endless": lambda: tc.RandomSampler(range(53), seed=0).endless(),
    "endless, unseeded": lambda: tc.RandomSampler(range(53)).endless(),
    "float32 of wide range": lambda: tc.WeightedRandomSampler(
        torch.logspace(-44, 0, 20), 20, False, seed=0
    ),
    "repeat": lambda: tc.RandomSampler(range(53), seed=0),
    "class batches": lambda: tc.BalancedBatchSampler(np.arange(3000) % 151, 8, 3, seed=0),
    "ties": lambda: tc.WeightedRandomSampler(np.ones(100_000), 100_000, False, seed=0),
}
FILES = "states_v1_seeding.json", "states_v1_orders.json", "states_v2.json", "states_v3.json"


@pytest.mark.parametrize("file", FILES)
@pytest.mark.sweep
def test_every_way_of_seeding_goes_on_with_the_same_items(file):
    for name, saved in json.loads((ROOT / "tests/data" / file).read_text()).items():
        iterator = iter(SEEDINGS[name]())
        iterator.load_state_dict(saved["state"])
        assert holds_all_of(saved["state"], iterator.state_dict())
        assert [next(iterator) for _ in saved["next"]] == saved["next"], name


def test_the_epochs_run_on_after_a_version_1_state():
    sampler = SAMPLERS["shuffled"]()
    iter(sampler).load_state_dict(SAVED["shuffled"]["state"])
    assert [list(sampler), list(sampler)] == [order(SAMPLERS["shuffled"], e) for e in (3, 4)]


@pytest.mark.parametrize("name", ["class batches", "ties"])
@pytest.mark.long
def test_an_earlier_order_lasts_to_the_end_of_its_pass_and_no_longer(name):
    """The state of "ties" was saved between two items that now come the other way round."""
    saved = json.loads((ROOT / "tests/data/states_v1_orders.json").read_text())[name]
    first = iter(SEEDINGS[name]())
    first.load_state_dict(saved["state"])
    sampler = SEEDINGS[name]()
    second = iter(sampler)
    second.load_state_dict(first.state_dict())
    rest = list(second)
    assert rest[:3] == saved["next"] != order(SEEDINGS[name])[-len(rest) :][:3]
    assert list(sampler) == order(SEEDINGS[name], 1)

"""Which items each of two real ranks sees, through Lightning, Accelerate and the HF Trainer."""

import json

import numpy as np
import pytest

import torch_compat as tc
from tests.programs import torchrun

SIZE, BATCH = 48, 4


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torchrun(2, "tests/bridge/two_ranks.py", folder)
    ranks = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]
    return {name: [rank[name] for rank in ranks] for name in ranks[0]}


@pytest.fixture(scope="module")
def order():
    sampler = tc.WeightedRandomSampler(np.arange(SIZE) + 1, SIZE, seed=0)
    return np.ravel([list(sampler) for _ in range(3)])


def by_item(order):
    return order.reshape(-1, 2).T.tolist()


def by_batch(order):
    return order.reshape(-1, 2, BATCH).swapaxes(0, 1).reshape(2, -1).tolist()


@pytest.mark.parametrize(
    ("name", "steps_done"),
    [
        ("lightning", 0),
        ("lightning, batched", 0),
        ("lightning, tensors", 0),
        ("lightning, after seek", 2),
        ("lightning, mid-epoch", 8),
        ("lightning, mid-epoch, workers", 8),
        ("lightning, epoch's end", 6),
        ("lightning, epoch's end, workers", 6),
        ("lightning, no loader state", 6),
        ("lightning, no loader state, workers", 6),
        ("lightning, between epochs", 12),
        ("lightning, between epochs, loader state", 12),
    ],
)
def test_lightning(seen, order, name, steps_done):
    assert seen[name] == by_item(order[steps_done * 2 * BATCH :])


def test_lightning_splits_a_global_sampler_itself(seen, order):
    epochs = np.hstack(np.reshape(seen["lightning, global"], (2, 3, -1)))
    np.testing.assert_array_equal(np.sort(epochs), np.sort(order.reshape(3, -1)))


def test_lightning_validates_each_item_once(seen):
    assert seen["lightning, validation"] == [[0, 2, 4, 6], [1, 3, 5]]


@pytest.mark.parametrize(
    ("name", "steps_done"),
    [
        ("accelerate", 0),
        ("accelerate, batched", 0),
        ("accelerate, tensors", 0),
        ("accelerate, mid-epoch", 8),
    ],
)
def test_accelerate(seen, order, name, steps_done):
    assert seen[name] == by_batch(order[steps_done * 2 * BATCH :])


def test_hugging_face(seen, order):
    whole, resumed = map(list, zip(*seen["hugging face"], strict=True))
    assert whole == by_batch(order)
    assert resumed == by_batch(order[8 * 2 * BATCH :])


def test_a_look_on_one_rank_changes_nothing(seen, order):
    assert seen["a look on one rank"] == [order[:SIZE].tolist()] * 2


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("lightning, batched and replaced", "use_distributed_sampler=False"),
        ("accelerate, sharded", "global sampler"),
        ("no seed", "seed="),
    ],
)
def test_traps_raise(seen, name, text):
    assert all(text in result for result in seen[name])

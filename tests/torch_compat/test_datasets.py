import numpy as np
import pytest
import torch
from torch.utils import data

import torch_compat as tc

SETTINGS = {"size": tc.Integers(1, 9, inclusive=True)}


class Rows(data.Dataset):
    def __init__(self, start, stop):
        self.values = torch.arange(start, stop)

    def __len__(self):
        return len(self.values)

    def __getitem__(self, key):
        if not isinstance(key, tc.Item):
            return self.values[key], self.values[key].numpy()
        value = self.values[key.index]
        return {"value": value, "list": value.tolist(), "seed": key.seed, **key.settings}


def nested(library, inner):
    """A split of a concatenation of a subset, whose inner parts may be torch's own."""
    subset = inner.Subset(Rows(100, 130), np.arange(29, 9, -1))
    joined = inner.ConcatDataset([Rows(0, 7), Rows(0, 0), subset])
    both = library.ConcatDataset([joined, Rows(50, 59)])
    return library.random_split(both, [0.75, 0.25], torch.Generator().manual_seed(0))[0]


VALUES = torch.stack([value for value, _ in nested(data, data)])


@pytest.mark.parametrize("inner", [data, tc])
@pytest.mark.parametrize("tensors", [False, True])
def test_items_reach_the_innermost_dataset(inner, tensors):
    def batches(tensors):
        sampler = tc.RandomSampler(VALUES, seed=0)
        return sampler.batched(13, tensors=tensors, settings=SETTINGS, item_seeds=True)

    given = {"batch_size": None, "sampler": batches(True)}
    loader = data.DataLoader(
        nested(tc, inner), **given if tensors else {"batch_sampler": batches(False)}
    )
    for batch, item in zip(loader, batches(True), strict=True):
        assert (
            batch["value"].tolist() == list(map(int, batch["list"])) == VALUES[item.index].tolist()
        )
        assert torch.equal(batch["seed"], item.seed)
        assert np.all(np.asarray(batch["size"]) == item.settings["size"])


@pytest.mark.parametrize(
    "key", [3, -1, np.int64(2), [5, 0, 9, 5], torch.arange(20), torch.tensor([4])]
)
def test_indices_and_batches_of_them(key):
    tensor, array = nested(tc, data)[key]
    assert tensor.tolist() == array.tolist() == VALUES[key].tolist()


def test_bad_keys():
    joined = tc.ConcatDataset([Rows(0, 2), Rows(2, 4)])
    for key in 4, -5, torch.tensor([0, 4]):
        with pytest.raises(IndexError):
            joined[key]
    for theirs in data.ConcatDataset([Rows(0, 2)]), data.Subset(Rows(0, 2), [1]):
        with pytest.raises(TypeError, match="torch_compat's Subset"):
            theirs[tc.Item(0, {}, None)]


def test_a_subclass_is_followed():
    class Negated(tc.Subset):
        def __getitem__(self, key):
            return -super().__getitem__(key)

    assert next(iter(data.DataLoader(Negated(range(9), [1, 2]), 2))).tolist() == [-1, -2]


def test_a_list_of_columns_is_not_taken_for_rows():
    class Columns(Rows):
        def __getitem__(self, key):
            return [self.values[key], self.values[key]]

    for first in 0, 1:
        with pytest.raises(ValueError, match="row for each index"):
            tc.ConcatDataset([Columns(0, 3), Columns(3, 6)])[first + torch.arange(4)]


@pytest.mark.filterwarnings("ignore:os.fork")
@pytest.mark.parametrize(("size", "workers"), [(1, 0), (3, 0), (3, 1)])
def test_a_batch_of_one_keeps_its_axis_in_numpy(size, workers):
    rows = np.arange(8).reshape(4, 2)
    for dataset in rows, tc.Subset(rows, range(4)), tc.ConcatDataset([rows[:2], rows[2:]]):
        batches = tc.SequentialSampler(rows).batched(size, tensors=True)
        loaded = list(data.DataLoader(dataset, None, sampler=batches, num_workers=workers))
        assert torch.cat(loaded).tolist() == rows.tolist()
    assert type(torch.ones(4)[list(batches)[-1]]) is torch.Tensor

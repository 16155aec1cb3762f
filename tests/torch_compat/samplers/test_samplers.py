import jax
import numpy as np
import pandas as pd
import pytest
import torch
from accelerate.data_loader import prepare_data_loader
from torch.utils import data

import jaxsample as js
import torch_compat as tc
from tests.support.stats import assert_follows, assert_uniform
from tests.torch_compat.samplers.each_sampler import interleave
from tests.torch_compat.samplers.test_contract import Echo, flatten, take

SETTINGS = {"digits": tc.Integers(1, 5, inclusive=True), "size": tc.OneOf([128, 224])}


@pytest.mark.parametrize(
    ("sampler", "stream"),
    [
        (lambda: tc.RandomSampler(range(70_001), seed=3), lambda: js.streams.Shuffled(3, 70_001)),
        (
            lambda: tc.RandomSampler(range(9), True, 500, seed=jax.random.key(3)),
            lambda: js.streams.Uniform(3, 9, 500),
        ),
        (
            lambda: tc.WeightedRandomSampler(torch.arange(99.0), 500, seed=-3),
            lambda: js.streams.Weighted(-3, 500, weights=np.arange(99)),
        ),
        (
            lambda: tc.WeightedRandomSampler(torch.arange(99.0), 50, False, seed=3),
            lambda: js.streams.Weighted(3, 50, weights=np.arange(99), replace=False),
        ),
    ],
)
@pytest.mark.sweep
def test_torch_and_jax_agree(sampler, stream):
    sampler, stream = sampler(), stream()
    for epoch in range(2):
        assert list(sampler) == stream.batch(epoch, stream.length).indices.tolist()


def test_settings_and_seeds_agree_with_jax_and_across_ranks():
    stream = js.streams.Shuffled(3, 40)
    for rank in range(2):
        batches = (
            tc.RandomSampler(range(40), seed=3)
            .shard(2, rank)
            .batched(5, settings=SETTINGS, item_seeds=True)
        )
        for step, items in enumerate([*batches, *batches]):
            batch = stream.batch(step, 5, num_replicas=2, settings=SETTINGS)
            words = jax.random.key_data(batch.keys[rank]).tolist()
            settings = {name: value.item() for name, value in batch.settings.items()}
            assert items == [
                (index, settings, high << 32 | low)
                for index, (high, low) in zip(batch.indices[rank].tolist(), words, strict=True)
            ]


def test_settings_can_be_held_and_can_be_any_object():
    settings = {"crop": tc.OneOf([(1, 1), None, "full"])}
    batches = tc.RandomSampler(range(18_000), seed=0).batched(
        1, settings=settings, settings_every=3
    )
    drawn = np.reshape(
        [settings["crop"].options.index(b[0].settings["crop"]) for b in batches], (-1, 3)
    )
    assert (drawn == drawn[:, :1]).all()
    assert_uniform(drawn[:, 0], 3)


@pytest.mark.long
def test_settings_reach_spawned_workers():
    def batches():
        return tc.RandomSampler(range(20), seed=0).batched(4, settings=SETTINGS, item_seeds=True)

    loader = data.DataLoader(
        Echo(),
        batch_sampler=batches(),
        collate_fn=list,
        num_workers=2,
        multiprocessing_context="spawn",
    )
    assert list(loader) == list(batches())


def test_tensor_batches():
    rows = torch.arange(100.0) * 2
    batches = tc.RandomSampler(rows, seed=0).batched(32, tensors=True)
    loader = data.DataLoader(data.TensorDataset(rows), batch_size=None, sampler=batches)
    loaded = [batch for (batch,) in loader]
    assert [len(batch) for batch in loaded] == [32, 32, 32, 4]
    assert torch.equal(torch.cat(loaded), rows[list(tc.RandomSampler(rows, seed=0))])
    item = next(iter(tc.RandomSampler(rows).batched(8, tensors=True, item_seeds=True)))
    assert item.index.dtype == item.seed.dtype == torch.int64


@pytest.mark.parametrize("batch_size", [1000, 2**15 + 1])
def test_batches_across_chunks(batch_size):
    def sampler():
        return tc.RandomSampler(range(250_001), seed=0).shard(3, 2)

    assert flatten(sampler().batched(batch_size)) == list(sampler())


@pytest.mark.parametrize("size", [2, 10, 12])
@pytest.mark.parametrize("drop_last", [False, True])
def test_sequential_shares_are_torchs(size, drop_last):
    for rank in range(4):
        ours, theirs = (
            module.DistributedSampler(range(size), 4, rank, False, drop_last=drop_last)
            for module in (tc, data)
        )
        assert (len(ours), ours.total_size, list(ours)) == (
            len(theirs),
            theirs.total_size,
            list(theirs),
        )


def test_distributed_sampler():
    shares = [
        list(tc.DistributedSampler(range(10), 4, rank, seed=9, pad=False)) for rank in range(4)
    ]
    assert interleave(shares) == list(tc.RandomSampler(range(10), seed=9))


def test_sizes_and_positions_past_32_bits():
    huge = take(tc.RandomSampler(range(2**40), seed=0), 20_000)
    assert len(set(huge)) == len(huge)
    assert_uniform(np.array(huge) >> 36, 16)
    long = tc.RandomSampler(range(10**10), True, 10**11, seed=0)
    long.seek(0, 2**32 - 3)
    shard = long.shard(2, 1)
    assert len(shard) == (10**11 - 2**32 + 3 + 1) // 2
    assert take(shard, 4) == take(long, 8)[1::2]


def test_weights_in_any_form_give_the_same_order_and_state():
    values = [1, 0, 3, 4]
    forms = [values, pd.Series(values), torch.tensor(values).bfloat16(), list(torch.tensor(values))]
    forms.append(torch.tensor(values, dtype=torch.float64, requires_grad=True))
    iterators = [iter(tc.WeightedRandomSampler(form, 9000, seed=0)) for form in forms]
    draws = [list(iterator) for iterator in iterators]
    assert_follows(draws[0], values)
    assert all(other == draws[0] for other in draws)
    assert all(other.state_dict() == iterators[0].state_dict() for other in iterators)


def test_a_dataset_that_grows_between_passes():
    items = [0, 1, 2]
    sampler = tc.RandomSampler(items)
    list(sampler)
    items.append(3)
    assert len(sampler) == 4
    assert sorted(sampler) == items


def test_a_state_keeps_the_size_with_which_its_pass_began():
    items = [0, 1, 2]
    iterator = iter(tc.RandomSampler(items, seed=0))
    next(iterator)
    items.append(3)
    with pytest.raises(ValueError, match="size 3"):
        iter(tc.RandomSampler(items, seed=0)).load_state_dict(iterator.state_dict())


@pytest.mark.filterwarnings("ignore:os.fork")
@pytest.mark.parametrize(("batch_size", "workers"), [(4, 2), (16, 0)])
def test_a_look_that_prefetches_a_whole_epoch_keeps_ranks_apart(batch_size, workers):
    shards = [tc.DistributedSampler(range(32), 2, rank) for rank in range(2)]
    loaders = [
        data.DataLoader(range(32), batch_size, sampler=s, num_workers=workers) for s in shards
    ]
    for shard in shards:
        shard.set_epoch(3)
    next(iter(loaders[0]))
    assert sorted(torch.cat([*loaders[0], *loaders[1]]).tolist()) == list(range(32))


def test_ranks_with_unequal_counts_stay_on_one_epoch():
    ranks = [tc.RandomSampler(range(9), seed=0).shard(2, r, pad=False).batched(4) for r in range(2)]
    for _ in range(3):
        assert sorted(flatten(flatten(take(own, len(own)) for own in ranks))) == list(range(9))


def test_seeking_past_a_short_last_batch():
    batches = tc.RandomSampler(range(10), seed=0).batched(4)
    batches.seek(0, 12)
    assert (len(batches), list(batches), batches.sampler.epoch) == (0, [], 1)
    assert len(take(batches.endless(), 9)) == 9


def test_accelerate_can_pad_tensor_batches():
    def dealt(rank):
        batches = tc.RandomSampler(range(12), seed=0).batched(4, tensors=True)
        loader = data.DataLoader(torch.arange(12), None, sampler=batches)
        return list(prepare_data_loader(loader, num_processes=2, process_index=rank))

    assert set(torch.cat(dealt(0) + dealt(1)).tolist()) == set(range(12))


def test_seeds_come_from_torch_by_default():
    orders = []
    for seed in 1, 1, 2:
        torch.manual_seed(seed)
        orders.append(list(tc.RandomSampler(range(50))))
    assert orders[0] == orders[1] != orders[2]
    assert (
        list(tc.RandomSampler(range(50), generator=torch.Generator().manual_seed(2))) == orders[2]
    )


def test_a_sampler_with_no_chosen_seed_takes_the_states():
    first, second = (iter(tc.RandomSampler(range(50))) for _ in range(2))
    next(first)
    second.load_state_dict(first.state_dict())
    assert list(second) == list(first)


@pytest.mark.parametrize(
    ("saved", "loaded", "text"),
    [
        (lambda: tc.RandomSampler(range(5)), lambda: tc.RandomSampler(range(6)), "size 5"),
        (
            lambda: tc.RandomSampler(range(5)),
            lambda: tc.RandomSampler(range(5), True),
            "replacement",
        ),
        (lambda: tc.RandomSampler(range(2)), lambda: tc.SubsetRandomSampler([0, 1]), "sampler"),
        (lambda: tc.SubsetRandomSampler([1, 0]), lambda: tc.SubsetRandomSampler([0, 1]), "indices"),
        (
            lambda: tc.WeightedRandomSampler([1, 2], 3),
            lambda: tc.WeightedRandomSampler([2, 1], 3),
            "weights",
        ),
    ],
)
def test_a_state_from_another_configuration(saved, loaded, text):
    with pytest.raises(ValueError, match=text):
        iter(loaded()).load_state_dict(iter(saved()).state_dict())


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: tc.RandomSampler([]), ValueError, "empty"),
        (lambda: tc.RandomSampler(range(2**45)), ValueError, "size"),
        (lambda: tc.RandomSampler([1], 5), TypeError, "replacement"),
        (lambda: tc.RandomSampler([1], num_samples=0), ValueError, "num_samples"),
        (lambda: tc.RandomSampler([1], seed=1.5), TypeError, "seed"),
        (lambda: tc.RandomSampler([1]).shard(2, 0), ValueError, "seed="),
        (lambda: tc.RandomSampler([1], seed=0).shard(2, 2), ValueError, "rank"),
        (lambda: tc.RandomSampler([1], seed=0).shard(), ValueError, "init_process_group"),
        (lambda: tc.DistributedSampler([1], 2, 0).shard(2, 0), ValueError, "already"),
        (lambda: tc.RandomSampler([1]).batched(0), ValueError, "batch_size"),
        (lambda: tc.RandomSampler([1]).batched(1, settings={"a": 3}), TypeError, "settings"),
        (lambda: tc.RandomSampler([1]).seek(0, 2), ValueError, "consumed"),
        (lambda: tc.RandomSampler([1]).set_epoch(-1), ValueError, "epoch"),
        (
            lambda: setattr(tc.MixtureSampler([1], [1]), "proportions", 1),
            AttributeError,
            "made with",
        ),
        (lambda: tc.BalancedSampler({0: "a"}), ValueError, "labels"),
        (lambda: list(tc.SubsetRandomSampler({1, 2})), TypeError, "set"),
        (
            lambda: list(tc.SubsetRandomSampler(["a"]).batched(1, tensors=True)),
            TypeError,
            "integer",
        ),
        (lambda: tc.RandomSampler([1]).seek(0, 1), ValueError, "seed="),
        (lambda: list(tc.SequentialSampler([]).endless()), ValueError, "at least one"),
        (lambda: tc.Integers(3, 3, inclusive=False), ValueError, r"\(3, 3, inclusive=True\)"),
        (lambda: tc.BatchSampler([1], 1).shard(2, 0), TypeError, "torch_compat sampler"),
        (lambda: list(tc.WeightedRandomSampler([1, np.nan], 1)), ValueError, "NaN at index 1"),
        (lambda: tc.WeightedRandomSampler([[1]], 1), ValueError, "shape"),
        (lambda: list(tc.WeightedRandomSampler([0, 1], 2, False)), RuntimeError, "1 are drawable"),
    ],
)
def test_bad_arguments(call, error, text):
    with pytest.raises(error, match=text):
        call()


def test_saving_at_every_step_changes_no_item():
    def sampler():
        return tc.RandomSampler(range(150_001), seed=0)

    iterator, seen = iter(sampler()), []
    while step := take(iterator, 4096):
        seen += step
        assert iterator.state_dict()["consumed"] == len(seen)
    assert seen == list(sampler())

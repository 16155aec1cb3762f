"""What every sampler promises: len, sharding, epochs, resume and pickling."""

import copy
import io
import itertools
import json
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader

import torch_compat as tc
from tests.torch_compat.samplers.each_sampler import SAMPLERS, SIZE, interleave, order
from torch_compat._iteration.passes import Pass

pytestmark = [
    pytest.mark.sweep,
    pytest.mark.parametrize("make", SAMPLERS.values(), ids=SAMPLERS),
    # Other tests in this process start JAX's backends; test_guest.py checks for the warning.
    pytest.mark.filterwarnings("ignore:os.fork", "ignore:.*set_vital"),
]
ranks, batch_sizes = st.integers(1, 5) | st.just(SIZE + 9), st.integers(1, 60)


def take(iterable, count):
    return list(itertools.islice(iterable, count))


def flatten(batches):
    return [item for batch in batches for item in batch]


class Echo(data.Dataset):
    def __getitem__(self, item):
        return item


@settings(max_examples=10)
@given(world=ranks, pad=st.booleans(), batch_size=batch_sizes, drop_last=st.booleans())
def test_ranks_split_one_order_and_len_is_exact(make, world, pad, batch_size, drop_last):
    sampler, shares = make(), []
    for rank in range(world):
        shard = sampler.shard(world, rank, pad=pad)
        assert isinstance(shard, data.DistributedSampler)
        length, share = len(shard), list(shard)
        assert length == len(share)
        shares.append(share)
        batches = sampler.batched(batch_size, drop_last).shard(world, rank, pad=pad)
        expected = list(data.BatchSampler(share, batch_size, drop_last))
        assert len(batches) == len(expected)
        assert list(batches) == expected
    assert len(interleave(shares)) == (-(-SIZE // world) * world if pad else SIZE)
    if pad and isinstance(sampler, tc.BucketBatchSampler):  # which splits its last batch instead
        assert interleave(shares)[: SIZE - 1] == order(make)[:-1]
    else:
        assert interleave(shares) == take(itertools.cycle(order(make)), len(interleave(shares)))


@settings(max_examples=10)
@given(
    before=st.tuples(st.integers(1, 4), batch_sizes),
    after=st.tuples(ranks, batch_sizes),
    steps=st.integers(0, 9),
)
def test_resume_with_other_ranks_and_another_batch_size(make, before, after, steps):
    def iterators(world, batch_size, epoch):
        shards = [make().shard(world, rank, pad=False) for rank in range(world)]
        for shard in shards:
            shard.set_epoch(epoch)
        return shards, [iter(shard.batched(batch_size)) for shard in shards]

    _, first = iterators(*before, epoch=2)
    seen = interleave([flatten(take(iterator, steps)) for iterator in first])
    shards, second = iterators(*after, epoch=0)  # as Fabric counts in a new process
    for iterator in second:
        iterator.load_state_dict(json.loads(json.dumps(first[0].state_dict())))
    assert seen + interleave([flatten(iterator) for iterator in second]) == order(make, 2)
    shards[0].set_epoch(1)
    assert list(shards[0]) == order(make, 3)[:: after[0]]


def test_each_pass_takes_the_next_epoch(make):
    for sampler in make(), make().shard(1, 0):
        iter(sampler)
        assert list(sampler) == order(make, 0)
        assert take(sampler, len(sampler)) == order(make, 1) != order(make, 0)
        assert list(sampler) == order(make, 2)


def test_an_abandoned_pass_moves_on_only_if_no_rank_can_fall_out_of_step(make):
    alone, sharded = make(), make().shard(2, 0, pad=False)
    for sampler in alone, sharded:
        next(iter(sampler))
    assert list(alone) == order(make, 1)
    assert list(sharded) == order(make, 0)[::2]


def test_an_epoch_that_was_set_stays_set(make):
    alone, sharded = make(), make().shard(2, 0, pad=False)
    for sampler in alone, sharded:
        sampler.set_epoch(0)
    assert list(sharded) == list(sharded) == order(make)[::2]
    passes = [list(alone) for _ in range(3)]
    assert passes[0] == order(make) and (alone.epoch, sharded.epoch) == (0, 0)
    assert len(set(map(str, passes + [order(make, epoch) for epoch in range(1, 4)]))) == 6
    alone.set_epoch(0)
    assert [list(alone), list(alone)] == passes[:2]


@pytest.mark.filterwarnings("ignore:this sampler keeps starting")
def test_a_look_does_not_throw_away_a_seek(make):
    alone, sharded = make(), make().shard(1, 0)
    for sampler in alone, sharded:
        sampler.seek(2, 4)
        next(iter(sampler))
    alone.set_epoch(2)
    assert list(alone) == list(sharded) == order(make, 2)[4:]
    sharded.set_epoch(2)  # as after a look whose prefetch reached the epoch's end
    assert [list(sharded), list(sharded)] == [order(make, 2)[4:], order(make, 2)]


def test_starting_one_order_again_and_again_warns_once(make):
    sampler = make().shard(2, 0)
    for _ in range(2):
        next(iter(sampler))
    with pytest.warns(UserWarning, match="set_epoch") as caught:
        for _ in range(5):
            next(iter(sampler))
    assert len(caught) == 1


@pytest.mark.parametrize("failing_read", [1, 2])
@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_a_pass_goes_on_after_an_error(make, monkeypatch, error, failing_read):
    expected, read, reads = order(make), Pass._read_block, itertools.count(1)

    def interrupted(*arguments):
        if next(reads) == failing_read:
            raise error
        return read(*arguments)

    monkeypatch.setattr(Pass, "_read_block", interrupted)
    for sampler in make(), make().endless():
        iterator, seen, reads = iter(sampler), [], itertools.count(1)
        with pytest.raises(error):
            seen.extend(itertools.islice(iterator, 2 * SIZE))
        assert iterator.state_dict()["consumed"] == len(seen)
        assert (seen + take(iterator, SIZE))[:SIZE] == expected


def test_a_shard_has_the_attributes_of_a_distributed_sampler(make):
    for sharded in make().shard(2, 1), make().shard(2, 1).batched(4):
        assert isinstance(sharded, data.DistributedSampler)
        found = {name: getattr(sharded, name) for name in vars(data.DistributedSampler([0], 1, 0))}
        assert len(found.pop("dataset")) > 0
        assert found == {
            **{"num_replicas": 2, "rank": 1, "epoch": 0, "seed": 0},
            **{"num_samples": 27, "total_size": 54, "shuffle": True, "drop_last": False},
        }


def test_skipping_in_the_wrong_epoch_is_refused(make):
    def loader():
        batches = data.BatchSampler(make(), 4, False)  # which hides the sampler's state
        return StatefulDataLoader(Echo(), batch_sampler=batches, collate_fn=list)

    first, refused, second = loader(), loader(), loader()
    list(first)
    seen = flatten(take(first, 3))
    for resumed in refused, second:
        resumed.load_state_dict(first.state_dict())
    with pytest.raises(RuntimeError, match=r"seek\(epoch, 0\)"):
        list(refused)
    second.batch_sampler.sampler.seek(1, 0)
    assert seen + flatten(second) == order(make, 1)


def test_the_epoch_is_bound_at_the_first_item(make):
    sampler = make()
    iterator = iter(sampler)
    sampler.set_epoch(3)
    first = next(iterator)
    sampler.set_epoch(7)
    assert [first, *iterator] == order(make, 3)
    assert list(sampler) == order(make, 7)


def test_seek(make):
    batches = make().batched(10)
    batches.seek(2, 25)
    batches.sampler.set_epoch(2)
    assert len(batches) == 3
    iterator = iter(batches)
    first = next(iterator)
    assert len(batches) == 3
    assert first + flatten(iterator) == order(make, 2)[25:]
    assert len(batches) == 6
    batches.set_epoch(3)
    assert flatten(batches) == order(make, 3)


def test_endless(make):
    expected = flatten(order(make, epoch) for epoch in range(4))
    sampler = make().endless().shard(3, 1)
    with pytest.raises(TypeError, match="endless"):
        len(sampler)
    first = take(sampler, 25)
    sampler.set_epoch(0)
    iterator = iter(sampler.batched(4))
    assert first + flatten(take(iterator, 5)) == expected[1::3][:45]
    resumed = iter(make().endless())
    resumed.load_state_dict(iterator.state_dict())
    assert take(resumed, 50) == expected[135:185]
    assert take(pickle.loads(pickle.dumps(sampler)), 9) == expected[1::3][45:54]
    sampler.set_epoch(1)
    assert take(sampler, 15) not in (expected[1::3][:15], order(make, 1)[1::3][:15])


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda s: pickle.loads(pickle.dumps(s))])
def test_copies(make, clone):
    for sampler in make(), make().shard(2, 1), make().shard(2, 1).batched(4):
        list(sampler)
        copied = clone(sampler)
        assert type(copied) is type(sampler)
        assert list(copied) == list(sampler)


def test_a_refused_state_changes_nothing(make):
    other = iter(make(seed=1))
    next(other)
    iterator = iter(make())
    first = take(iterator, 5)
    state = iterator.state_dict()
    for bad, text in [
        (other.state_dict(), "seed"),
        (state | {"version": 99}, "version"),
        (state | {"consumed": 6}, "checksum"),
        (state | {"epoch": "0"}, "epoch"),
        ({name: state[name] for name in state if name != "consumed"}, "consumed"),
        (iter(make().endless()).state_dict(), "endless"),
        (None, "dict"),
    ]:
        with pytest.raises(ValueError, match=text):
            iterator.load_state_dict(bad)
    assert first + list(iterator) == order(make)


def test_loading_rewinds_a_running_iterator(make):
    iterator = iter(make())
    take(iterator, 3)
    state = iterator.state_dict()
    take(iterator, 20)
    iterator.load_state_dict(state)
    assert list(iterator) == order(make)[3:]
    with pytest.raises(RuntimeError, match="exhausted"):
        iterator.load_state_dict(state)


@pytest.mark.parametrize(
    "workers", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]
)
def test_dataloader(make, workers):
    for given_as in {"sampler": make(), "batch_size": 8}, {"batch_sampler": make().batched(8)}:
        loader = data.DataLoader(Echo(), collate_fn=list, **given_as, **workers)
        for epoch in range(2):
            length, batches = len(loader), list(loader)
            assert length == len(batches)
            assert flatten(batches) == order(make, epoch)


@pytest.mark.parametrize(("workers", "batched"), [(0, False), (0, True), (2, False), (2, True)])
def test_stateful_dataloader_resumes_in_a_later_epoch(make, workers, batched):
    if workers and isinstance(make(), tc.PrioritizedSampler):
        with pytest.raises(RuntimeError, match="latest priorities"):
            iter(StatefulDataLoader(Echo(), sampler=make(), num_workers=workers))
        return

    def loader():
        given_as = (
            {"batch_sampler": make().batched(4)}
            if batched
            else {"sampler": make(), "batch_size": 4}
        )
        return StatefulDataLoader(Echo(), collate_fn=list, num_workers=workers, **given_as)

    def reloaded(source):
        torch.save(source.state_dict(), file := io.BytesIO())
        fresh = loader()
        fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        return fresh

    first = loader()
    list(first)
    seen = flatten(take(first, 3))
    second = reloaded(first)
    assert seen + flatten(second) == order(make, 1)
    assert flatten(reloaded(second)) == flatten(second) == order(make, 2)

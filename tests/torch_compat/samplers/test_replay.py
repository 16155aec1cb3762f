import copy
import json
import pickle

import jax
import numpy as np
import pytest
import torch
from torch.utils import data

import jaxsample as js
import torch_compat as tc
from tests.support.stats import assert_follows
from tests.torch_compat.samplers.test_contract import Echo, flatten, take
from torch_compat._samplers import priorities


def segments(**options):
    return tc.SegmentSampler([5, 0, 2, 7], 3, seed=0, **options)


def test_segments_follow_the_lengths_and_ranks_split_one_draw():
    drawn = take(segments(), 9000)
    assert_follows([segment.episode for segment in drawn], [5, 0, 2, 7])
    assert all(segment.stop - segment.start == 3 for segment in drawn)
    assert flatten(take(segments().shard(3, 1).batched(7), 9)) == drawn[1::3][:63]
    assert next(iter(segments().batched(4, tensors=True))).tolist() == list(map(list, drawn[:4]))


@pytest.mark.filterwarnings("ignore:os.fork")
def test_segments_go_on_resume_and_reach_workers():
    drawn, sampler = take(segments(), 60), segments()
    iterator = iter(sampler)
    assert take(sampler, 5) + take(iterator, 5) == drawn[:10]
    resumed = iter(segments().batched(4))
    resumed.load_state_dict(iterator.state_dict())
    assert next(resumed) == take(pickle.loads(pickle.dumps(sampler)), 4) == drawn[10:14]
    with pytest.raises(ValueError, match="mode"):
        iter(segments(mode="inside")).load_state_dict(iterator.state_dict())
    loader = data.DataLoader(
        Echo(), batch_sampler=segments().batched(4), collate_fn=list, num_workers=2
    )
    assert flatten(take(loader, 5)) == drawn[:20]


def test_episodes_grow_while_the_sampler_runs(caplog):
    lengths = []
    batches = iter(tc.SegmentSampler(lambda: lengths, 2, mode="inside").batched(50))
    lengths.append(2)
    assert set(next(batches)) == {(0, 0, 2)}
    lengths[:] = 3, 0, 2
    with jax.log_compiles():
        assert set(next(batches)) == {(0, 0, 2), (0, 1, 3), (2, 0, 2)}
    assert "Compiling" not in caplog.text


def test_ranks_can_keep_to_their_own_episodes():
    own = take(segments(own_episodes=True).shard(2, 0), 9000)
    assert_follows([segment.episode for segment in own], [5, 0, 2, 0])
    for world, rank in (3, 1), (6, 5):
        with pytest.raises(ValueError, match=f"no episode.*rank {rank} of {world}"):
            segments(own_episodes=True).shard(world, rank)


@pytest.mark.parametrize("batched", [False, True])
def test_an_update_counts_from_the_next_draw(batched):
    sampler = tc.PrioritizedSampler(torch.zeros(100))
    with pytest.raises(ValueError, match="all zero"):
        next(iter(sampler))
    iterator = iter(sampler.batched(3) if batched else sampler)
    for index in range(1, 5):
        sampler.update(
            torch.tensor([index - 1, index, index]), torch.tensor([0, 0, 1e-9], requires_grad=True)
        )
        assert next(iterator) == ([index] * 3 if batched else index)


@pytest.mark.parametrize("batch_size", [None, 7])
def test_draws_made_early_change_neither_the_order_nor_the_position(batch_size):
    def passes(update):
        sampler = tc.PrioritizedSampler(np.arange(50), 3000, seed=0)
        iterator = iter(sampler.batched(batch_size) if batch_size else sampler)
        for count in 1, 2, 300, 1, 100:
            yield take(iterator, count)
            if update:
                sampler.update([9], [9])  # no change, but what was drawn early is discarded
            yield iterator.state_dict()
        yield list(iterator), sampler.epoch

    assert list(passes(True)) == list(passes(False))


def test_an_update_reaches_every_open_pass():
    sampler = tc.PrioritizedSampler([1, 0], 1000, seed=0)
    iterators = iter(sampler), iter(sampler.shard(2, 1).batched(1))
    assert [next(iterator) for iterator in iterators] == [0, [0]]
    sampler.update([0, 1], [0, 1])
    assert [list(iterator) for iterator in iterators] == [[1] * 999, [[1]] * 499]


def test_alpha_strata_and_importance_weights():
    assert_follows(list(tc.PrioritizedSampler([1, 0, 9], 9000, alpha=0.5, seed=0)), [1, 0, 3])
    sampler = tc.PrioritizedSampler([1, 0, 9], 12, alpha=0.5, strata=4)
    assert list(sampler.batched(4)) == [[0, 2, 2, 2]] * 3
    torch.testing.assert_close(sampler.importance_weights([0, 2], 1.0), torch.tensor([1, 1 / 3]))


def test_priorities_are_part_of_the_state():
    sampler = tc.PrioritizedSampler(np.ones(40), seed=0)
    iterator = iter(sampler)
    take(iterator, 5)
    sampler.update(range(20), np.arange(20) * 1e-3)
    fresh = tc.PrioritizedSampler(np.zeros(40), seed=0)
    resumed = iter(fresh)
    resumed.load_state_dict(json.loads(json.dumps(iterator.state_dict())))
    assert torch.equal(fresh.priorities, sampler.priorities)
    assert list(resumed) == list(iterator)


def test_a_bad_update_sets_nothing_and_a_deep_copy_is_independent():
    sampler = tc.PrioritizedSampler([0, 1, 0])
    for indices, values, text in [
        ([0, 3], [1, 1], "range"),
        ([0, 1], [1, -1], "negative"),
        ([0, 1], [1, 1, 1], "shape"),
    ]:
        with pytest.raises(ValueError, match=text):
            sampler.update(indices, values)
    copy.deepcopy(sampler).update([0], [9])
    assert list(sampler) == [1, 1, 1] and sampler.priorities.tolist() == [0, 1, 0]


@pytest.mark.parametrize("world", [1, 3, 7])
@pytest.mark.sweep
def test_bucket_ranks_get_equally_many_batches_and_each_item_once(world):
    lengths = np.random.default_rng(0).integers(1, 100, 500)
    stream, seen = js.streams.Bucketed(4, lengths, 300), []
    for rank in range(world):
        sampler = tc.BucketBatchSampler(torch.tensor(lengths), 300, seed=4).shard(world, rank)
        length, batches = len(sampler), list(sampler)
        assert length == len(batches) == stream.steps_per_epoch(1, world)
        assert all(0 < len(batch) * lengths[batch].max() <= 300 for batch in batches)
        for step in 0, length - 1:
            indices, mask, _ = jax.device_get(stream.take(step, num_replicas=world, rank=rank))
            assert batches[step] == indices[mask].tolist()
        seen += flatten(batches)
    assert sorted(seen) == list(range(500))


def test_a_mixture_reads_a_concat_dataset():
    both = data.ConcatDataset([["a"] * 3, ["b"] * 50])
    assert [both[index] for index in tc.MixtureSampler(both, torch.tensor([3, 1]), 40)].count(
        "a"
    ) == 30
    assert max(tc.MixtureSampler([1, 2**40], [1, 1], 20, seed=0)) > 2**32


def test_an_interrupted_update_leaves_the_draws_true_to_the_priorities(monkeypatch):
    sampler, update = tc.PrioritizedSampler([1, 0], 1000, seed=0), priorities.apply_update_in_place
    iterator = iter(sampler)
    assert next(iterator) == 0

    def interrupted(*arguments):
        update(*arguments)  # which uses up the donated tree
        raise KeyboardInterrupt

    monkeypatch.setattr(priorities, "apply_update_in_place", interrupted)
    with pytest.raises(KeyboardInterrupt):
        sampler.update([0, 1], [0, 1])
    assert sampler.priorities.tolist() == [0, 1]
    assert list(iterator) == [1] * 999


def test_new_items_get_the_largest_priority_and_updates_may_be_masked():
    sampler = tc.PrioritizedSampler(torch.zeros(4), alpha=0.5, seed=0)
    assert sampler.max == 0
    where = torch.tensor([True, True, False, True])
    sampler.update(torch.tensor([0, 1, -1, 3]), torch.tensor([1, 16, np.nan, 4]), where=where)
    sampler.update(2, sampler.max)
    sampler.update([], [], where=[])
    assert sampler.priorities.tolist() == [1, 16, 16, 4]
    assert sampler.get(torch.tensor([[3, 0]])).tolist() == [[4, 1]] and sampler.get(3) == 4
    np.testing.assert_allclose(sampler.importance_weights([1, 3], 1, "buffer"), [0.25, 0.5], 1e-6)
    with pytest.raises(IndexError, match="got -1"):
        sampler.get([-1])
    assert tc.PrioritizedSampler([1e-300, 3e-300], seed=0).max == 3e-300


def test_turning_the_cores_checks_off_leaves_torchs_on():
    sampler = tc.PrioritizedSampler([1, 2], seed=0)
    with js.checks(False):
        with pytest.raises(ValueError, match="NaN"):
            sampler.update([0], [np.nan])
        with pytest.raises(ValueError, match="all zero"):
            tc.multinomial(torch.zeros(2**15), 1)
    assert sampler.priorities.tolist() == [1, 2]


@pytest.mark.long
def test_with_more_ranks_than_items_in_the_last_batch_jax_masks_and_torch_repeats():
    lengths, ranks = [4, 4], range(5)
    indices, mask, _ = js.streams.Bucketed(0, lengths, 8).take(0, num_replicas=5)
    first, second = indices[mask].tolist()
    assert mask.sum(1).tolist() == [1, 1, 0, 0, 0] and {first, second} == {0, 1}
    shards = [list(tc.BucketBatchSampler(lengths, 8, seed=0).shard(5, rank)) for rank in ranks]
    assert shards == [[[item]] for item in (first, second, first, second, first)]


def test_a_bucketed_stream_is_no_sampler_of_items():
    stream = js.streams.Bucketed(0, [2, 9, 3, 10, 3], 10, num_buckets=2)
    with pytest.raises(TypeError, match="BucketBatchSampler"):
        tc.StreamSampler(stream)
    numbers = iter(tc.StreamSampler(stream.batch_numbers()))
    assert numbers.state_dict()["sampler"] == "Bucketed"  # so that earlier states still open
    assert sorted(numbers) == [0, 1, 2]

"""What scripts do to torch's samplers. Where a test takes `library`, torch's pass it too."""

import copy
import pickle
import sys
import warnings
import weakref

import numpy as np
import pandas as pd
import pytest
import torch
from accelerate import data_loader
from ignite.distributed.auto import DistributedProxySampler
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader

import torch_compat as tc
from tests.torch_compat.samplers.each_sampler import interleave
from tests.torch_compat.samplers.test_contract import Echo, flatten, take

pytestmark = pytest.mark.filterwarnings("ignore:os.fork", "ignore:.*set_vital")
both = pytest.mark.parametrize("library", [data, tc], ids=["torch", "ours"])

UNSEEDED = {
    "random": lambda **given: tc.RandomSampler(range(40), **given),
    "subset": lambda **given: tc.SubsetRandomSampler(range(40), **given),
    "weighted": lambda **given: tc.WeightedRandomSampler(np.ones(40), 40, **given),
    "balanced": lambda **given: tc.BalancedSampler(np.arange(40) % 3, **given),
    "class batches": lambda **given: tc.BalancedBatchSampler(np.arange(40) % 5, 2, 3, **given),
    "mixture": lambda **given: tc.MixtureSampler([10, 30], [1, 2], **given),
    "buckets": lambda **given: tc.BucketBatchSampler([5] * 40, 10, **given),
    "prioritized": lambda **given: tc.PrioritizedSampler(np.ones(40), **given),
    "segments": lambda **given: tc.SegmentSampler([50, 70], 3, **given),
    "endless": lambda **given: tc.RandomSampler(range(40), **given).endless(),
}
every_kind = pytest.mark.parametrize("make", UNSEEDED.values(), ids=UNSEEDED)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def generator(seed=1):
    return torch.Generator().manual_seed(seed)


# Seeds.


@every_kind
@pytest.mark.sweep
def test_each_pass_draws_its_seed_at_its_first_item(make):
    sampler = make()
    iterator, before = iter(sampler), torch.get_rng_state()
    iterator.state_dict()
    assert torch.equal(before, torch.get_rng_state())
    torch.manual_seed(1)
    first, second = take(iterator, 6), take(sampler, 6)
    assert first != second
    sampler.set_epoch(3)
    sampler.generator = generator()
    assert [take(sampler, 6), take(sampler, 6)] == [first, second]


@every_kind
def test_a_state_carries_the_pass_and_the_samplers_own_generator(make):
    sampler, resumed = make(generator=generator()), make(generator=generator())
    take(sampler, 1)
    iterator, second = iter(sampler), iter(resumed)
    take(iterator, 2)
    second.load_state_dict(iterator.state_dict())
    assert take(second, 4) + take(resumed, 6) == take(iterator, 4) + take(sampler, 6)


@pytest.mark.parametrize("taken", [0, 3])
def test_the_pass_after_a_resume_is_new_though_the_script_seeded_torch_again(taken):
    iterator = iter(sampler := tc.RandomSampler(range(40)))
    take(iterator, taken)
    state = iterator.state_dict()
    unbroken = list(iterator), list(sampler)
    torch.manual_seed(0)
    (iterator := iter(sampler)).load_state_dict(state)
    assert (list(iterator), list(sampler)) == unbroken


@pytest.mark.parametrize("workers", [0, 1])
def test_a_generator_that_was_seeded_for_the_next_epoch_is_left_alone(workers):
    def loader():
        sampler = tc.RandomSampler(range(40), generator=generator())
        return StatefulDataLoader(range(40), None, sampler=sampler, num_workers=workers)

    first, second = loader(), loader()
    list(first)
    second.load_state_dict(first.state_dict())
    for either in first, second:
        either.sampler.generator.manual_seed(2)
    assert list(first) == list(second)


def test_shards_take_a_generators_seed_once():
    sampler = tc.RandomSampler(range(40), generator=generator())
    first = sampler.shard(2, 0)
    list(sampler)
    assert sorted([*first, *sampler.shard(2, 1)]) == list(range(40))


@pytest.mark.parametrize("seed", [None, 0])
def test_ignites_ranks_agree_and_resume(seed):
    def rank(number):
        sampler = tc.WeightedRandomSampler(np.ones(40), 40, False, seed=seed)
        return DistributedProxySampler(sampler, 2, number)

    running, resumed = rank(0), rank(1)
    first = list(running)
    for wrapper in running, resumed:
        wrapper.set_epoch(2)
    own = list(running)
    assert own != first and sorted([*own, *resumed]) == list(range(40))


def test_only_an_unseeded_shuffle_offers_itself_for_replacement():
    for seed in None, 0:
        sampler = tc.RandomSampler(range(5), seed=seed)
        for same in sampler, copy.copy(sampler), pickle.loads(pickle.dumps(sampler)):
            assert isinstance(same, tc.RandomSampler)
            assert (
                isinstance(same, data.RandomSampler) == hasattr(same, "generator") == (seed is None)
            )


# Data that changes.


@both
@pytest.mark.parametrize("replacement", [True, False])
def test_weights_are_read_at_each_pass(library, replacement):
    weights = torch.zeros(4, dtype=torch.float64)
    sampler = library.WeightedRandomSampler(weights, 1, replacement)
    weights[1] = 1
    assert list(sampler) == [1]
    sampler.weights[1:3] = torch.tensor([0, 1])
    assert list(sampler) == [2]
    sampler.weights, sampler.num_samples = torch.tensor([0.0] * 5 + [1, 1]), 2
    assert set(sampler) <= {5, 6} and len(sampler) == len(list(sampler)) == 2


@both
def test_weights_are_shared_only_if_they_are_float64(library):
    for dtype, expected in (np.float64, 0), (np.float32, 1):
        weights = np.array([0, 1], dtype)
        sampler = library.WeightedRandomSampler(weights, 1)
        weights[:] = 1, 0
        assert list(sampler) == [expected] and sampler.weights.dtype == torch.float64


@both
@pytest.mark.parametrize("container", [list, np.array, torch.tensor])
def test_indices_are_read_at_each_pass(library, container):
    sampler = library.SubsetRandomSampler(indices := container([3, 4]))
    assert sorted(sampler) == [3, 4]
    indices[0] = 5
    assert sorted(sampler) == [4, 5]
    sampler.indices = pool = []
    assert list(sampler) == []
    pool += 7, 8, 9
    assert len(sampler) == 3 and sorted(sampler) == pool


@both
@pytest.mark.parametrize("keys", [["a", "b"], [(0, 1), (0, 2)], [(1,), (2, 3)], [0.5], [2**70]])
def test_keys_of_any_kind(library, keys):
    assert sorted(library.SubsetRandomSampler(keys)) == keys


def test_epochs_run_on_through_changes_that_shards_and_batches_follow():
    sampler = tc.WeightedRandomSampler(np.ones(40), 30, seed=0)
    shards = [sampler.shard(2, rank) for rank in range(2)]
    for epoch, owner in enumerate([sampler, *shards]):
        owner.weights = weights = pd.Series(np.arange(40) % (epoch + 2))
        expected = tc.WeightedRandomSampler(weights, 30, seed=0)
        expected.set_epoch(epoch)
        assert interleave([flatten(shard.batched(4)) for shard in shards]) == list(expected)


def test_a_running_pass_keeps_its_data_and_an_endless_one_reads_it_in_each_cycle():
    indices = list(range(100_000))
    iterator = iter(tc.SubsetRandomSampler(indices))
    seen = take(iterator, 5)
    indices[:] = 1, 2, 3
    assert sorted(seen + list(iterator)) == list(range(100_000))
    sampler = tc.SubsetRandomSampler(indices, seed=0).endless()
    seen = take(iterator := iter(sampler), 4)
    indices += 4, 5
    assert sorted(seen[3:] + take(iterator, 2)) == [1, 2, 3]
    assert sorted(take(iterator, 2) + take(sampler, 3)) == indices


def test_bad_weights_use_up_no_epoch():
    sampler = tc.WeightedRandomSampler([1.0, -1], 20, seed=0)
    iterator = iter(sampler)
    with pytest.raises(RuntimeError, match="negative at index 1"):
        next(iterator)
    sampler.weights[1] = 1
    assert list(iterator) == list(tc.WeightedRandomSampler([1, 1], 20, seed=0))


def test_which_states_go_on_with_other_data():
    def resumed(sampler, taken, **changes):
        take(iterator := iter(sampler), taken)
        state = iterator.state_dict()
        vars(sampler).update(changes)
        (iterator := iter(sampler)).load_state_dict(state)
        return list(iterator), sorted(sampler)

    assert resumed(tc.SubsetRandomSampler([0, 1], seed=0), 2, indices=[4, 5, 6]) == ([], [4, 5, 6])
    assert resumed(tc.WeightedRandomSampler([1, 0], 2), 1, weights=[0, 1]) == ([1], [1, 1])
    with pytest.raises(ValueError, match=r"weights.*use seek"):
        resumed(tc.WeightedRandomSampler([1, 0], 2, seed=0), 1, weights=[0, 1])
    with pytest.raises(ValueError, match="indices"):
        resumed(tc.SubsetRandomSampler([b"a", b"b"]), 1, indices=[b"b", b"a"])
    batches = tc.WeightedRandomSampler([1, 0], 3, seed=0).batched(2, drop_last=True)
    list(iterator := iter(batches))
    batches.sampler.weights = [0, 1]
    iter(batches).load_state_dict(iterator.state_dict())
    assert list(batches) == [[1, 1]]


@pytest.mark.parametrize(
    "make",
    [
        lambda: tc.SequentialSampler([]),
        lambda: tc.SubsetRandomSampler(np.empty(0, int), seed=0),
        lambda: tc.BalancedSampler([], seed=0),
        lambda: tc.BalancedBatchSampler([], 2, 2, seed=0),
        lambda: tc.BucketBatchSampler([], 9, seed=0),
        lambda: tc.MixtureSampler([[], []], [1, 1], seed=0),
    ],
)
def test_an_empty_split_yields_nothing(make):
    for sampler in make(), make().batched(2), make().shard(2, 1), tc.DistributedSampler([], 2, 1):
        iterator = iter(sampler)
        iterator.load_state_dict(iterator.state_dict())
        assert not sampler and len(sampler) == 0 and list(iterator) == list(sampler) == []
    assert make().gather([]) == []


# Subclasses.


def evens(library, **given):
    class Evens(library.SubsetRandomSampler):
        def __iter__(self):
            return (index for index in super().__iter__() if index % 2 == 0)

        def __len__(self):
            return 11

    return Evens(range(22), **given)


@both
def test_batches_follow_a_subclass_and_any_iterable(library):
    assert sorted(flatten(library.BatchSampler(evens(library), 4, False))) == list(range(0, 22, 2))
    assert list(library.BatchSampler(range(5), 2, False)) == [[0, 1], [2, 3], [4]]
    assert next(iter(library.BatchSampler(iter(int, 1), 2, True))) == [0, 0]


@pytest.mark.parametrize("given", [lambda: {"seed": 3}, lambda: {"generator": generator()}])
def test_shards_follow_a_subclass(given):
    sampler = evens(tc, **given())
    shards, orders = [sampler.shard(3, rank) for rank in range(3)], set()
    for _ in range(3):
        next(iter(shards[0]))
        order = interleave([flatten(shard.batched(3)) for shard in shards])
        assert sorted(order[:11]) == list(range(0, 22, 2)) and order[11:] == order[:1]
        orders.add(tuple(order))
    assert len(orders) == 3
    next(iterator := iter(shards[0]))
    (resumed := iter(evens(tc, **given()).shard(3, 0))).load_state_dict(iterator.state_dict())
    assert list(resumed) == list(iterator)
    with pytest.raises(TypeError, match="endless"):
        sampler.endless()


def test_tensors_and_settings_over_a_subclass_and_any_iterable():
    batches, plain = evens(tc, seed=3).batched(4, tensors=True), evens(tc, seed=3)
    for _ in range(2):
        assert torch.cat(list(batches)).tolist() == list(plain)
    (items,) = tc.BatchSampler([5, 6], 2, item_seeds=True)
    assert [item.index for item in items] == [5, 6] and items[0].seed != items[1].seed


@both
def test_a_sampler_of_ones_own(library):
    class Counting(library.Sampler[int]):
        def __init__(self):
            self.epoch, self.seed, self.num_samples, self.rank = -1, "any", 2, 9

        def __iter__(self):
            self.epoch += 1
            return iter([self.epoch] * self.num_samples)

    loader = data_loader.prepare_data_loader(data.DataLoader(Echo(), 2, sampler=Counting()))
    assert [next(iter(loader)).tolist() for _ in range(3)] == [[0, 0], [1, 1], [2, 2]]
    assert list(Counting()) == [0, 0]


def test_a_shard_tells_a_subclass_of_each_epoch():
    class Curriculum(tc.WeightedRandomSampler):
        def set_epoch(self, epoch):
            super().set_epoch(epoch)
            self.weights = torch.eye(3)[epoch]

    shard = Curriculum([1, 1, 1], 4, seed=0).shard(2, 0)
    shard.set_epoch(2)
    assert list(shard) == [2, 2]
    shard.seek(1, 2)
    assert list(shard) == [1]


def test_a_seeded_sampler_of_ones_own():
    class Own(tc.Sampler[int]):
        def __init__(self):
            self.epoch = 0
            super().__init__(seed=100)

        def __iter__(self):
            return iter(range(self.seed + self.epoch, self.seed + self.epoch + 4))

        def __len__(self):
            return 4

    shard = Own().shard(2, 1)
    shard.seek(10, 2)
    assert [list(shard), list(shard)] == [[113], [112, 114]]
    with pytest.raises(TypeError, match="shard"):
        Own().seek(0, 2)
    with pytest.raises(ValueError, match="4 items, but gave 2"):
        Own().gather([1, 2])


@pytest.mark.parametrize("workers", [0, 1])
def test_a_finished_pass_that_is_only_skipped_through_takes_no_epoch(workers):
    first, second = (
        StatefulDataLoader(Echo(), 4, sampler=evens(tc, seed=0), num_workers=workers)
        for _ in range(2)
    )
    list(first)
    second.load_state_dict(first.state_dict())
    second.sampler.seek(1, 0)
    assert torch.equal(torch.cat(list(second)), torch.cat(list(first)))


def test_a_subclass_that_outruns_its_len_is_refused():
    class Forever(tc.RandomSampler):
        def __iter__(self):
            while True:
                yield from super().__iter__()

    with pytest.raises(ValueError, match="more items than its len"):
        list(Forever(range(3), seed=0).shard(2, 0))


@both
def test_subclasses_of_distributed_sampler(library):
    class Twice(library.DistributedSampler):
        def __init__(self, *arguments):
            super().__init__(*arguments, shuffle=False)
            self.num_samples, self.total_size = 5, 10

    class Own(library.DistributedSampler[int]):
        def __init__(self):
            self.epoch, self.seed, self.num_samples = 0, 10, 1

        def __iter__(self):
            return iter([self.seed + self.epoch])

    assert (len(twice := Twice(range(5), 2, 1)), list(twice)) == (5, [1, 3, 0, 2, 4])
    (own := Own()).set_epoch(3)
    assert (len(own), list(own)) == (1, [13])


@both
def test_a_distributed_sampler_keeps_its_order_until_an_attribute_changes(library):
    sampler = library.DistributedSampler(range(40), 2, 0)
    orders = [list(sampler)]
    assert list(data.DataLoader(range(40), None, sampler=sampler)) == orders[0]
    for name, value in ("epoch", 3), ("seed", 9), ("epoch", -1), ("rank", 1), ("shuffle", False):
        setattr(sampler, name, value)
        order = list(sampler)
        assert order == list(sampler) and order not in orders
        orders.append(order)
    assert order == list(range(1, 40, 2))


def test_sequential_shards_pad_only_on_request():
    sampler = tc.SequentialSampler(range(5))
    assert [list(sampler.shard(2, rank)) for rank in range(2)] == [[0, 2, 4], [1, 3]]
    assert list(sampler.shard(2, 1, pad=True)) == [1, 3, 0]
    assert list(sampler.batched(2).shard(2, 1)) == [[1, 3]]


# Errors and warnings.


def test_a_pass_keeps_none_of_its_callers_alive():
    def caller():
        batch = torch.ones(1)
        next(iter(sampler))
        return weakref.ref(batch)

    sampler = tc.SequentialSampler(range(9))
    assert caller()() is None


def test_a_sampler_inside_vmap_names_the_calls_that_work_there():
    with pytest.raises(RuntimeError, match=r"multinomial.*transition"):
        torch.vmap(lambda row: tc.WeightedRandomSampler(row, 1))(torch.ones(2, 3))


def test_a_stack_that_has_changed_is_not_passed_over(monkeypatch):
    loader = data_loader.prepare_data_loader(data.DataLoader(Echo(), sampler=tc.RandomSampler([0])))
    with warnings.catch_warnings(action="error"):
        list(loader)
    monkeypatch.delattr(sys.modules["accelerate.data_loader"], "SkipBatchSampler")
    with pytest.warns(UserWarning, match="does not recognise this version of accelerate"):
        list(loader)


def test_skipping_in_a_new_order_warns():
    first, second = (
        StatefulDataLoader(
            Echo(), batch_sampler=data.BatchSampler(tc.RandomSampler([0] * 9), 2, False)
        )
        for _ in range(2)
    )
    next(iter(first))
    second.load_state_dict(first.state_dict())
    with pytest.warns(UserWarning, match="items will repeat"):
        list(second)


def test_a_pass_that_skipping_could_not_resume_warns():
    sampler = tc.RandomSampler(range(9), seed=0)
    sampler.set_epoch(3)
    for _ in range(2):
        list(StatefulDataLoader(Echo(), 2, sampler=sampler))
    with pytest.warns(UserWarning, match="could not resume"):
        list(StatefulDataLoader(Echo(), batch_sampler=data.BatchSampler(sampler, 2, False)))


def test_ignites_wrapper_leaves_an_epoch_that_was_set_on_the_sampler():
    wrapped, alone = (tc.RandomSampler(range(40), seed=0) for _ in range(2))
    for sampler in wrapped, alone:
        sampler.set_epoch(3)
    assert list(DistributedProxySampler(wrapped, 2, 0)) == list(alone)[::2]

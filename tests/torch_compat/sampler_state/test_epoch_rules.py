"""Random histories of a seeded sampler, against a plain model of the manual's table of epochs."""

import functools
import json
import pickle

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import torch_compat as tc
from tests.torch_compat.samplers.test_contract import flatten, take

pytestmark = pytest.mark.filterwarnings("ignore:this sampler keeps starting")
SIZE = 24


def fresh():
    return tc.RandomSampler(range(SIZE), seed=5)


@functools.cache
def order(epoch, repeat):
    sampler = fresh()
    sampler.set_epoch(epoch)
    return [list(sampler) for _ in range(repeat + 1)][-1]


class Histories(RuleBasedStateMachine):
    @initialize(world=st.sampled_from([None, 1, 2]), batch_size=st.sampled_from([None, 1, 5]))
    def start(self, world, batch_size):
        self.is_sharded, self.world, self.batch_size = world is not None, world or 1, batch_size
        self.restart_process()
        self.saved = None

    def restart_process(self):
        self.sampler = fresh().shard(self.world, 0, pad=False) if self.is_sharded else fresh()
        self.epoch = self.repeat = 0
        self.is_set, self.skipped = False, 0
        self.sought, self.just_sought = (None, 0), False
        self.number, self.lag = None, 0  # the caller's last number, and how far it is behind

    def move_on(self):
        self.skipped = 0
        if not self.is_set:
            self.epoch, self.repeat = self.epoch + 1, 0
        elif not self.is_sharded:
            self.repeat += 1

    def read(self, iterator, units):
        taken = take(iterator, units)
        return flatten(taken) if self.batch_size else taken

    def iterator(self):
        return iter(self.sampler.batched(self.batch_size) if self.batch_size else self.sampler)

    @rule(units=st.sampled_from([1, 2, "all", "all and one more"]))
    def iterate_or_abandon_and_save(self, units):
        start, size = (self.epoch, self.repeat), self.batch_size or 1
        expected = order(*start)[self.skipped :: self.world]
        whole = max(-(-len(expected) // size), 1)
        units = {"all": whole, "all and one more": whole + 1}.get(units, units)
        iterator = self.iterator()
        assert self.read(iterator, units) == expected[: units * size]
        consumed = min(self.skipped + units * size * self.world, SIZE)
        self.saved = json.dumps(iterator.state_dict()), start, consumed, self.is_set
        self.just_sought = False
        if self.epoch != self.sought[0]:
            self.sought = None, 0
        if units >= whole or not self.is_sharded:
            self.move_on()

    def go_to(self, epoch):
        self.skipped = self.sought[1] if epoch == self.sought[0] else 0
        self.epoch, self.repeat, self.is_set = epoch, 0, True

    @precondition(lambda self: not self.lag)
    @rule(epoch=st.integers(0, 4))
    def set_epoch(self, epoch):
        if self.just_sought and epoch < self.sought[0]:
            return  # a count that restarted, which has a rule of its own
        self.sampler.set_epoch(epoch)
        self.go_to(epoch)

    @precondition(lambda self: self.just_sought and self.sought[0] > 0)
    @rule()
    def count_from_zero(self):
        self.sampler.set_epoch(0)
        self.go_to(self.sought[0])
        self.number, self.lag = 0, self.epoch
        self.iterate_or_abandon_and_save(1)

    @precondition(lambda self: self.lag)
    @rule(step=st.integers(0, 1), units=st.sampled_from([1, "all"]))
    def count_on(self, step, units):
        self.number += step
        self.sampler.set_epoch(self.number)
        self.go_to(self.number + self.lag)
        self.iterate_or_abandon_and_save(units)

    @rule(epoch=st.integers(0, 4), consumed=st.sampled_from([0, 6, SIZE]))
    def seek(self, epoch, consumed):
        self.sampler.seek(epoch, consumed)
        self.is_set &= epoch == self.epoch
        self.epoch, self.repeat, self.skipped = epoch, 0, consumed
        self.sought, self.just_sought, self.lag = (epoch, consumed), True, 0

    @precondition(lambda self: self.saved)
    @rule(finish=st.booleans())
    def load_in_a_new_process(self, finish):
        self.restart_process()
        state, (self.epoch, self.repeat), consumed, self.is_set = self.saved
        rest = order(self.epoch, self.repeat)[consumed :: self.world]
        iterator = self.iterator()
        iterator.load_state_dict(json.loads(state))
        if finish:
            assert self.read(iterator, SIZE) == rest
        if finish or not rest or not self.is_sharded:
            self.move_on()

    @rule()
    def copy(self):
        self.sampler = pickle.loads(pickle.dumps(self.sampler))

    @invariant()
    def knows_its_next_pass(self):
        assert self.sampler.epoch == self.epoch
        assert len(self.sampler) == len(range(self.skipped, SIZE, self.world))


TestHistories = Histories.TestCase
TestHistories.settings = settings(max_examples=150, stateful_step_count=25)

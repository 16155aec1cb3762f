"""Starting, saving and restoring a pass, from a sampler's seed, epoch, shard and order."""

import dataclasses
import functools
import warnings
from collections.abc import Collection
from typing import Any

import torch

from jaxsample._interop import seed_as_integer
from torch_compat._addressing import seeds, state
from torch_compat._addressing.epochs import Epochs, Position
from torch_compat._addressing.seeds import SeedLike
from torch_compat._addressing.shards import ShardSpec
from torch_compat._addressing.state import Checkpoint, State
from torch_compat._reading.batching import Batching
from torch_compat._reading.orders import Order
from torch_compat._reading.passes import Pass
from torch_compat._trainers import PassStart, meet_trainers

_REPEATS_BEFORE_A_WARNING = 3  # a look at a batch, and then the real pass, are only two


class PassSource:
    """The private half of `Sampler`. It has class defaults, as subclasses may skip `__init__`."""

    seed: Any = None
    _is_seeded = _is_sharded = _is_endless = _saves_its_data = False
    _is_random = True
    _takes_a_trainers_seed = False
    _changing_fields: Collection[str] = ()  # of a state: those that may change between passes
    _seed_was_drawn = False
    _latest_pass: Pass | None = None
    _same_starts: tuple[Any, int] = None, 0  # the latest start, and how often in a row
    _has_warned = False

    # What each kind of sampler defines.

    def _current_order(self) -> Order:
        """The data as it is now."""
        raise TypeError(f"{type(self).__name__} does not define both __iter__ and __len__")

    def _order_at(self, seed: int, position: Position) -> Order:
        return self._current_order()

    def _epoch_length(self) -> int:
        return self._current_order().length

    def _shard_spec(self) -> ShardSpec:
        return ShardSpec()

    def _check_shard(self, shard: ShardSpec) -> None:
        """Refuse a share that could never be read."""

    def _fields_that_may_differ(self, checkpoint: Checkpoint) -> Collection[str]:
        """Between a state from the middle of a pass and this sampler."""
        return ()

    # The seed.

    def _take_seed(self, generator: torch.Generator | None, seed: SeedLike | None) -> None:
        if seed is None:
            # A seeded sampler has no such attribute: Accelerate would make all ranks sync it.
            self.generator = generator
        elif generator is None:
            self.seed, self._is_seeded = seed_as_integer(seed), True
        else:
            raise TypeError("pass seed= or generator=, not both")

    def _own_generator(self) -> torch.Generator | None:
        return None if self._is_seeded else getattr(self, "generator", None)

    def _seed_for_shards(self) -> int:
        return self.seed if self._is_seeded else self._drawn_seed

    @functools.cached_property
    def _drawn_seed(self) -> int:
        if self._own_generator() is None:
            raise ValueError(
                "ranks must agree on one order: give the sampler the same seed= on each of them"
            )
        return seeds.draw(self._own_generator())

    # The epoch.

    @functools.cached_property
    def _epoch_state(self) -> Epochs:
        return Epochs(self._is_sharded, self._is_endless)

    def _upcoming_position(self) -> Position:
        latest, upcoming = self._latest_pass, self._epoch_state.upcoming
        return (
            latest.position()
            if self._is_endless and latest and latest.start is upcoming
            else upcoming
        )

    def _items_skipped(self) -> int:
        """The items before the `seek` of the coming or running pass."""
        sought, latest = self._epoch_state.seek_position, self._latest_pass
        is_running = latest and latest.start is sought and latest.is_running()
        return sought.consumed if sought and (is_running or self._epoch_state.is_sought) else 0

    def _copy_epochs(self) -> Epochs:
        return dataclasses.replace(self._epoch_state, upcoming=self._upcoming_position())

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_epoch_state": self._copy_epochs(), "_latest_pass": None}

    # What an iterator calls.

    def _begin_pass(self, batching: Batching | None, saved: State | None) -> Pass:
        current = None if saved is None else self._pass_from_state(saved, batching)
        self._epoch_state.upcoming = self._upcoming_position()
        start = PassStart(
            epochs=self._epoch_state,
            replicas=self._shard_spec().replicas,
            is_seeded=self._is_seeded,
            is_random=self._is_random,
            saves_its_data=self._saves_its_data,
            is_loading=saved is not None,
        )
        meet_trainers(start)
        if saved and current:
            self._restore_pass(saved, current, start.state_is_stale)
        if current is None or start.state_is_stale:
            current = self._next_pass(batching, seeds.draw, start.shared_seed)
            current.is_counted = not start.is_discarded
            if current.is_counted:
                self._epoch_state.begin()
                self._warn_of_repeats(current)
        if batching and start.needs_lists:
            current.batching = batching.as_lists()
        self._latest_pass = current
        current.order.watch(current)
        if not (current.units or current.is_endless):
            self._finish_pass(current)
        return current

    def _preview_pass(self, batching: Batching | None) -> Pass:
        """The next pass, without starting it."""
        return self._next_pass(batching, seeds.peek)

    def _renew_pass(self, current: Pass) -> Pass:
        """An endless pass reads its data anew at each lap."""
        consumed = current.position().consumed
        is_due = consumed % current.order.stretch < current.unit * current.shard.replicas
        if not is_due or (order := self._current_order()).is_same_as(current.order):
            return current
        lap, offset = divmod(consumed, current.order.length)
        start = current.start._replace(consumed=lap * order.length + offset)
        renewed = dataclasses.replace(current, order=order, start=start)
        if self._latest_pass is current and self._epoch_state.upcoming is current.start:
            self._latest_pass, self._epoch_state.upcoming = renewed, start
        return renewed

    def _finish_pass(self, current: Pass) -> None:
        if current.is_counted:
            self._epoch_state.finish(current.start)

    def _save_pass(self, current: Pass) -> State:
        generator = seeds.save_generator(self._own_generator())
        checkpoint = Checkpoint(
            current.seed, current.position(), self._epoch_state.is_set, generator
        )
        return state.write(checkpoint, self._describe_order(current.order))

    def _next_pass(
        self, batching: Batching | None, draw_seed: seeds.Draw, shared_seed: int | None = None
    ) -> Pass:
        if self._is_seeded:
            seed, start = seed_as_integer(self.seed), self._upcoming_position()
        elif shared_seed is not None and self._takes_a_trainers_seed:
            seed, start = seed_as_integer(shared_seed), self._upcoming_position()
        else:
            seed, start = draw_seed(self._own_generator()), Position()
        order = self._order_at(seed, start)
        return Pass(order, seed, start, self._shard_spec(), self._is_endless, batching)

    def _describe_order(self, order: Order) -> State:
        return order.description | {"endless": self._is_endless} | order.save()

    def _pass_from_state(self, saved: State, batching: Batching | None) -> Pass:
        """The pass that goes on from a state, if the state fits. It changes nothing."""
        checkpoint = state.read(saved)
        seed, start = checkpoint.seed, checkpoint.position
        order = self._order_at(seed, start)
        may_differ = {*order.save(), *self._fields_that_may_differ(checkpoint)}
        length = saved["length"] if type(saved.get("length")) is int else order.length
        left = self._shard_spec().count(length - start.consumed)
        if not (self._is_endless or (batching.count(left) if batching else left)):
            may_differ.update(self._changing_fields)  # a finished pass needs no data
            if length != order.length:
                start = start._replace(consumed=order.length)
        is_chosen = self._is_seeded and not self._seed_was_drawn
        own_seed = {"seed": seed_as_integer(self.seed)} if is_chosen else {}
        state.verify(saved, self._describe_order(order) | own_seed, may_differ)
        return Pass(order, seed, start, self._shard_spec(), self._is_endless, batching)

    def _restore_pass(self, saved: State, loaded: Pass, is_stale: bool) -> None:
        checkpoint, generator = state.read(saved), self._own_generator()
        is_finished = is_stale or not (loaded.units or loaded.is_endless)
        loaded.order.restore(saved)
        self._epoch_state.load(loaded.start, checkpoint.epoch_is_set, is_finished)
        seeds.restore_generator(generator, checkpoint.generator)
        if self._seed_was_drawn:
            self.seed = loaded.seed
        elif not (self._is_seeded or is_finished) and seeds.peek(generator) == loaded.seed:
            seeds.draw(generator)  # or the next pass would repeat this one

    def _warn_of_repeats(self, current: Pass) -> None:
        start, (earlier, count) = (current.seed, current.start, current.shard), self._same_starts
        if self._has_warned or not (self._is_random and self._is_seeded):
            return
        self._same_starts = start, count + 1 if start == earlier else 1
        if self._same_starts[1] == _REPEATS_BEFORE_A_WARNING:
            self._has_warned = True
            warnings.warn(
                f"this sampler keeps starting epoch {current.start.epoch} again, in the same "
                "order. For a new order, call set_epoch with a new number before each pass: on the "
                "loader under Accelerate, and otherwise on the sampler.",
                stacklevel=1,
            )

"""How a sampler starts, saves and restores a pass, which is one iteration over it.

A `Pass` is made from four things: a seed, a start position that the sampler's `Epochs` chooses, a
`ShardSpec`, and an `Order` that holds the sampler's data as it is at that moment. `PassLifecycle`
brings them together whenever a `SamplerIterator` asks for a pass.

Users subclass the samplers, so the private names here are long enough not to clash with theirs.
"""

import dataclasses
import functools
import warnings
from collections.abc import Collection
from typing import Any

import torch

from jaxsample._interop import seed_as_integer
from torch_compat._iteration.batching import Batching
from torch_compat._iteration.orders import Order
from torch_compat._iteration.passes import Pass
from torch_compat._sampler_state import seeds, state
from torch_compat._sampler_state.epochs import Epochs, Position
from torch_compat._sampler_state.seeds import SeedLike
from torch_compat._sampler_state.shards import ShardSpec
from torch_compat._sampler_state.state import Checkpoint, State
from torch_compat._trainers import PassStart, apply_trainer_workarounds

# Two equal starts in a row are normal: a peek at one batch, and then the real pass.
_REPEATS_BEFORE_A_WARNING = 3


class PassLifecycle:
    """The private half of `Sampler`.

    Every attribute has a default on the class, because a subclass may not call `__init__`.

    Attributes:
        _is_seeded: Whether `seed` is used for every pass. Otherwise each pass draws its own.
        _is_sharded: Whether the sampler serves one rank's share of the order.
        _is_endless: Whether a pass continues from one epoch into the next.
        _saves_priorities: Whether a saved state holds the data itself, and not only its digest.
        _is_random: Whether the order depends on the seed.
        _takes_a_trainers_seed: Whether an unseeded pass uses the seed that a trainer shares
            between its ranks, if there is one.
        _fields_that_vary_by_pass: The fields of a saved state that may change between passes.
        _seed_was_drawn: Whether `seed` came from a generator and not from the user, as for a shard
            of an unseeded sampler. A loaded state then replaces it, and need not agree with it.
        _latest_pass: The pass that started last.
        _equal_pass_starts: The seed, start and shard of the latest pass, and how many passes in a
            row have had them.
    """

    seed: Any = None
    _is_seeded = _is_sharded = _is_endless = _saves_priorities = False
    _is_random = True
    _takes_a_trainers_seed = False
    _fields_that_vary_by_pass: Collection[str] = ()
    _seed_was_drawn = False
    _latest_pass: Pass | None = None
    _equal_pass_starts: tuple[tuple[int, Position, ShardSpec] | None, int] = None, 0
    _has_warned_of_repeats = False

    # The methods that each kind of sampler may override.

    def _current_order(self) -> Order:
        """Return the order over the sampler's data as it is at this moment."""
        raise TypeError(f"{type(self).__name__} does not define both __iter__ and __len__")

    def _order_at(self, seed: int, position: Position) -> Order:
        """Return the order for a pass. Only a view of a custom `__iter__` needs the arguments."""
        return self._current_order()

    def _epoch_length(self) -> int:
        """Return the number of positions in an epoch, over all ranks."""
        return self._current_order().length

    def _shard_spec(self) -> ShardSpec:
        return ShardSpec()

    def _check_shard(self, shard: ShardSpec) -> None:
        """Raise if `shard` could never be read from this sampler."""

    def _fields_that_may_differ(self, checkpoint: Checkpoint) -> Collection[str]:
        """Return the fields in which even an unfinished state may differ from this sampler."""
        return ()

    # The seed.

    def _store_seed_or_generator(
        self, generator: torch.Generator | None, seed: SeedLike | None
    ) -> None:
        if seed is None:
            # A seeded sampler must lack this attribute, or Accelerate would sync it across ranks.
            self.generator = generator
        elif generator is None:
            self.seed, self._is_seeded = seed_as_integer(seed), True
        else:
            raise TypeError("pass seed= or generator=, not both")

    def _own_generator(self) -> torch.Generator | None:
        """Return the user's generator, or None if the sampler is seeded or uses the global one."""
        return None if self._is_seeded else getattr(self, "generator", None)

    def _seed_for_shards(self) -> int:
        return self.seed if self._is_seeded else self._drawn_seed

    @functools.cached_property
    def _drawn_seed(self) -> int:
        """A seed from the user's generator. It is drawn once, so that all shards get the same."""
        if self._own_generator() is None:
            raise ValueError(
                "ranks must agree on one order: give the sampler the same seed= on each of them"
            )
        return seeds.draw_seed(self._own_generator())

    # The epoch.

    @functools.cached_property
    def _epoch_state(self) -> Epochs:
        return Epochs(self._is_sharded, self._is_endless)

    def _upcoming_position(self) -> Position:
        """Return where the next pass starts.

        An endless sampler continues from wherever its latest pass has reached, unless `seek` or
        `set_epoch` has chosen another position since that pass started.
        """
        latest, upcoming = self._latest_pass, self._epoch_state.upcoming
        if self._is_endless and latest and latest.start is upcoming:
            return latest.position()
        return upcoming

    def _items_skipped(self) -> int:
        """Return how many items `seek` cuts from the running or next pass, which `len` omits."""
        sought, latest = self._epoch_state.seek_position, self._latest_pass
        is_running = latest and latest.start is sought and latest.is_running()
        return sought.consumed if sought and (is_running or self._epoch_state.starts_at_seek) else 0

    def _copy_epochs(self) -> Epochs:
        """Return a copy of the epoch state that includes the progress of an endless pass."""
        return dataclasses.replace(self._epoch_state, upcoming=self._upcoming_position())

    def __getstate__(self) -> dict[str, Any]:
        # A copy counts its own epochs. It drops the latest pass, which does not pickle.
        return vars(self) | {"_epoch_state": self._copy_epochs(), "_latest_pass": None}

    # The methods that a `SamplerIterator` calls.

    def _begin_pass(self, batching: Batching | None, saved: State | None) -> Pass:
        """Start the next pass or, given a `saved` state, the rest of the pass that saved it."""
        # The state is checked first, so that a bad one raises before anything has changed.
        current = None if saved is None else self._pass_from_state(saved, batching)
        self._epoch_state.upcoming = self._upcoming_position()
        start = PassStart(
            epochs=self._epoch_state,
            replicas=self._shard_spec().replicas,
            is_seeded=self._is_seeded,
            is_random=self._is_random,
            saves_priorities=self._saves_priorities,
            is_loading=saved is not None,
        )
        # If a trainer is calling, this may correct the epoch, set more fields of `start`, or raise.
        apply_trainer_workarounds(start)
        if saved and current:
            self._restore_pass(saved, current, start.state_is_stale)
        # A stale state is from an epoch that the trainer has left, so a new pass replaces its own.
        if current is None or start.state_is_stale:
            current = self._build_next_pass(batching, seeds.draw_seed, start.shared_seed)
            current.is_counted = not start.is_discarded
            if current.is_counted:
                self._epoch_state.record_start()
                self._warn_of_repeats(current)
        if batching and start.needs_lists:
            current.batching = batching.as_lists()
        self._latest_pass = current
        current.order.track_pass(current)
        if not (current.num_units or current.is_endless):
            self._finish_pass(current)  # An empty pass has no last unit that would finish it.
        return current

    def _preview_pass(self, batching: Batching | None) -> Pass:
        """Return the next pass without starting it, so that no epoch or generator advances."""
        return self._build_next_pass(batching, seeds.peek_seed)

    def _refresh_endless_pass(self, current: Pass) -> Pass:
        """Return a pass that continues `current` over the sampler's latest data.

        The data is read again only in the first step after each `refresh_interval` items. At other
        times, or if the data is unchanged, the result is `current` itself.
        """
        consumed = current.position().consumed
        items_per_step = current.unit_size * current.shard.replicas
        is_due = consumed % current.order.refresh_interval < items_per_step
        if not is_due or (order := self._current_order()).is_same_as(current.order):
            return current
        # The new order may have another length, so carry over whole epochs and the rest separately.
        whole_epochs, offset = divmod(consumed, current.order.length)
        start = current.start._replace(consumed=whole_epochs * order.length + offset)
        refreshed = dataclasses.replace(current, order=order, start=start)
        # If the sampler's next pass would have continued `current`, it must continue the new one.
        if self._latest_pass is current and self._epoch_state.upcoming is current.start:
            self._latest_pass, self._epoch_state.upcoming = refreshed, start
        return refreshed

    def _finish_pass(self, current: Pass) -> None:
        if current.is_counted:
            self._epoch_state.record_finish(current.start)

    def _save_pass(self, current: Pass) -> State:
        generator = seeds.save_generator(self._own_generator())
        checkpoint = Checkpoint(
            current.seed, current.position(), self._epoch_state.is_set, generator
        )
        return state.write(checkpoint, self._describe_order(current.order))

    # The steps of those methods.

    def _build_next_pass(
        self, batching: Batching | None, get_seed: seeds.SeedSource, shared_seed: int | None = None
    ) -> Pass:
        """Return the next pass, without recording that it has started.

        Args:
            batching: How to group the items, or None for single items.
            get_seed: Gives an unseeded pass its seed from a generator.
            shared_seed: The seed that a trainer would give torch's `RandomSampler` on all ranks.
        """
        if self._is_seeded:
            seed, start = seed_as_integer(self.seed), self._upcoming_position()
        elif shared_seed is not None and self._takes_a_trainers_seed:
            seed, start = seed_as_integer(shared_seed), self._upcoming_position()
        else:  # A new seed gives a new order, so the epoch plays no part.
            seed, start = get_seed(self._own_generator()), Position()
        order = self._order_at(seed, start)
        return Pass(order, seed, start, self._shard_spec(), self._is_endless, batching)

    def _describe_order(self, order: Order) -> State:
        """Return the fields of a saved state that describe the sampler and its data."""
        return order.description | {"endless": self._is_endless} | order.save_data()

    def _pass_from_state(self, saved: State, batching: Batching | None) -> Pass:
        """Return the pass that continues a saved state, without changing the sampler.

        Raises:
            ValueError: The state is damaged, or does not fit this sampler.
        """
        checkpoint = state.read(saved)
        seed, start = checkpoint.seed, checkpoint.position
        order = self._order_at(seed, start)
        # Data that the state holds in full will be restored from it, so it need not match.
        may_differ = {*order.save_data(), *self._fields_that_may_differ(checkpoint)}
        # The state has not been verified yet, so its length may be missing or damaged.
        saved_length = saved["length"] if type(saved.get("length")) is int else order.length
        items_left = self._shard_spec().count(saved_length - start.consumed)
        if not (self._is_endless or (batching.count(items_left) if batching else items_left)):
            # A finished pass reads no data, so the data may have changed since. The pass must
            # stay finished even if the epoch has become longer.
            may_differ.update(self._fields_that_vary_by_pass)
            if saved_length != order.length:
                start = start._replace(consumed=order.length)
        user_chose_seed = self._is_seeded and not self._seed_was_drawn
        required_seed = {"seed": seed_as_integer(self.seed)} if user_chose_seed else {}
        state.verify(saved, self._describe_order(order) | required_seed, may_differ)
        return Pass(order, seed, start, self._shard_spec(), self._is_endless, batching)

    def _restore_pass(self, saved: State, loaded: Pass, is_stale: bool) -> None:
        """Restore the sampler's data, epoch and generator from a verified state.

        Args:
            saved: The state.
            loaded: The pass that `_pass_from_state` made from it.
            is_stale: Whether the trainer has left the state's epoch, which counts as finishing it.
        """
        checkpoint, generator = state.read(saved), self._own_generator()
        is_finished = is_stale or not (loaded.num_units or loaded.is_endless)
        loaded.order.restore_data(saved)
        self._epoch_state.record_load(loaded.start, checkpoint.epoch_is_set, is_finished)
        seeds.restore_generator(generator, checkpoint.generator)
        if self._seed_was_drawn:
            self.seed = loaded.seed
        elif not (self._is_seeded or is_finished) and seeds.peek_seed(generator) == loaded.seed:
            # The generator is about to give this pass's seed again, as when a restarted script
            # has seeded torch as before. Use that seed up, or the next pass would repeat this one.
            seeds.draw_seed(generator)

    def _warn_of_repeats(self, current: Pass) -> None:
        """Warn, once, if a seeded sampler starts the same random order several times in a row."""
        start = current.seed, current.start, current.shard
        previous_start, count = self._equal_pass_starts
        if self._has_warned_of_repeats or not (self._is_random and self._is_seeded):
            return
        count = count + 1 if start == previous_start else 1
        self._equal_pass_starts = start, count
        if count == _REPEATS_BEFORE_A_WARNING:
            self._has_warned_of_repeats = True
            warnings.warn(
                f"this sampler keeps starting epoch {current.start.epoch} again, in the same "
                "order. For a new order, call set_epoch with a new number before each pass: on the "
                "loader under Accelerate, and otherwise on the sampler.",
                stacklevel=1,
            )

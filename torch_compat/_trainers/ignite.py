"""Workarounds for Ignite's `DistributedProxySampler`.

That wrapper splits a sampler over the ranks, and does not forward `set_epoch` to it. So the epoch
is read from the wrapper, unless the user has set one on the sampler.
"""

from torch_compat._trainers.call_stack import Callers, PassStart


def adjust_pass(callers: Callers, start: PassStart) -> None:
    wrapper = callers.find("ignite.distributed.auto", "DistributedProxySampler.__iter__")
    if wrapper is None:
        return
    if not start.epochs.set_epoch_numbers:
        start.epochs.set_epoch(wrapper.epoch)
    if start.is_shortened_by_seek:
        raise RuntimeError(
            "Ignite's wrapper cannot go on from the middle of an epoch: give it sampler.shard()"
        )

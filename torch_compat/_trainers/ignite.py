"""Ignite's wrapper splits a sampler over the ranks, and keeps `set_epoch` to itself."""

from torch_compat._trainers.callers import Callers, PassStart


def meet(callers: Callers, start: PassStart) -> None:
    wrapper = callers.find("ignite.distributed.auto", "DistributedProxySampler.__iter__")
    if wrapper is None:
        return
    if not start.epochs.requests:
        start.epochs.set_epoch(wrapper.epoch)
    if start.is_shortened:
        raise RuntimeError(
            "Ignite's wrapper cannot go on from the middle of an epoch: give it sampler.shard()"
        )

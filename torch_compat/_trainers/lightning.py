"""Lightning starts a loader before it calls `set_epoch`, and reads `len` once."""

from torch_compat._trainers.callers import Callers, PassStart


def meet(callers: Callers, start: PassStart) -> None:
    _meet_fabric(callers, start, "lightning.fabric")
    _meet_fabric(callers, start, "lightning_fabric")
    _meet_trainer(callers, start, "lightning.pytorch")
    _meet_trainer(callers, start, "pytorch_lightning")


def _meet_fabric(callers: Callers, start: PassStart, package: str) -> None:
    if callers.find(f"{package}.wrappers", "_FabricDataLoader.__iter__") is not None:
        start.overrule_count(trainer_calls=1)
    wrapper = callers.find(f"{package}.utilities.distributed", "DistributedSamplerWrapper.__iter__")
    if wrapper is None:
        return
    if start.replicas > 1 and wrapper.num_replicas > 1:
        raise RuntimeError(
            "Lightning is splitting a sampler that is sharded already, which would lose most of "
            "its data: pass use_distributed_sampler=False"
        )
    if start.is_shortened:
        raise RuntimeError(
            "Lightning's wrapper cannot go on from the middle of an epoch: give it sampler.shard()"
        )
    start.shared_seed = wrapper.seed
    # Older versions of the wrapper keep `set_epoch` to themselves.
    if not start.epochs.requests and wrapper.epoch > start.epochs.upcoming.epoch:
        start.epochs.go_to(wrapper.epoch)


def _meet_trainer(callers: Callers, start: PassStart, package: str) -> None:
    fit_loop = f"{package}.loops.fit_loop"
    if (loop := callers.find(fit_loop, "_FitLoop.run", "_FitLoop.setup_data")) is None:
        return
    trainer = loop.trainer
    if start.is_shortened and trainer.reload_dataloaders_every_n_epochs != 1:
        raise RuntimeError(
            "Lightning reads len once, so after this seek it would cut every later epoch short: "
            "resume with StatefulDataLoader, or pass reload_dataloaders_every_n_epochs=1"
        )
    epochs = start.epochs
    if callers.find(fit_loop, "_FitLoop.setup_data") is None:
        if epochs.applied_early is not None:  # Lightning's own call never reached this sampler
            epochs.is_set, epochs.applied_early = False, None
            epochs.go_to(epochs.upcoming.epoch + 1)
        return
    if callers.find(f"{package}.loops.fetchers", "_DataFetcher.__iter__") is None:
        return
    progress, is_between = loop.epoch_progress.current, loop.epoch_loop.batch_progress.is_last_batch
    epoch = progress.started if is_between else progress.processed
    start.state_is_stale, epochs.applied_early = is_between, None
    epochs.set_epoch(epoch)
    # Lightning trains on this pass in its first epoch, and after a resume. Otherwise it drops it.
    is_reloading = callers.find(fit_loop, "_FitLoop.on_advance_start") is not None
    if not is_reloading and (epoch == 0 or trainer.ckpt_path is not None):
        epochs.applied_early = epoch

"""Workarounds for Lightning's Trainer and for Fabric, each of which has two package names.

The Trainer starts a loader before it calls `set_epoch`, and reads the loader's `len` only once.
Fabric calls `set_epoch` with its own count of passes, which starts from 0 in each process. Both may
wrap a sampler to split it over the ranks.
"""

from torch_compat._trainers.call_stack import Callers, PassStart


def adjust_pass(callers: Callers, start: PassStart) -> None:
    _adjust_for_fabric(callers, start, "lightning.fabric")
    _adjust_for_fabric(callers, start, "lightning_fabric")
    _adjust_for_trainer(callers, start, "lightning.pytorch")
    _adjust_for_trainer(callers, start, "pytorch_lightning")


def _adjust_for_fabric(callers: Callers, start: PassStart, package: str) -> None:
    """Handle Fabric's loader, and its distributed wrapper, which the Trainer uses too."""
    if callers.find(f"{package}.wrappers", "_FabricDataLoader.__iter__") is not None:
        start.prefer_user_epoch(trainer_calls=1)
    wrapper = callers.find(f"{package}.utilities.distributed", "DistributedSamplerWrapper.__iter__")
    if wrapper is None:
        return
    if start.replicas > 1 and wrapper.num_replicas > 1:
        raise RuntimeError(
            "Lightning is splitting a sampler that is sharded already, which would lose most of "
            "its data: pass use_distributed_sampler=False"
        )
    if start.is_shortened_by_seek:
        raise RuntimeError(
            "Lightning's wrapper cannot go on from the middle of an epoch: give it sampler.shard()"
        )
    start.shared_seed = wrapper.seed
    # Older versions of the wrapper do not forward `set_epoch` to the sampler.
    if not start.epochs.set_epoch_numbers and wrapper.epoch > start.epochs.upcoming.epoch:
        start.epochs.go_to(wrapper.epoch)


def _adjust_for_trainer(callers: Callers, start: PassStart, package: str) -> None:
    """Give a pass that starts in `setup_data` the epoch that the Trainer has yet to set.

    If the Trainer will train on that pass, `epochs.applied_early` records the epoch, so that the
    Trainer's late call to `set_epoch` is ignored and does not start the epoch again.
    """
    fit_loop = f"{package}.loops.fit_loop"
    if (loop := callers.find(fit_loop, "_FitLoop.run", "_FitLoop.setup_data")) is None:
        return
    trainer = loop.trainer
    if start.is_shortened_by_seek and trainer.reload_dataloaders_every_n_epochs != 1:
        raise RuntimeError(
            "Lightning reads len once, so after this seek it would cut every later epoch short: "
            "resume with StatefulDataLoader, or pass reload_dataloaders_every_n_epochs=1"
        )
    epochs = start.epochs
    if callers.find(fit_loop, "_FitLoop.setup_data") is None:
        if epochs.applied_early is not None:
            # Lightning's `set_epoch` never reached this sampler, so the sampler counts its own
            # epochs from here on.
            epochs.is_set, epochs.applied_early = False, None
            epochs.go_to(epochs.upcoming.epoch + 1)
        return
    if callers.find(f"{package}.loops.fetchers", "_DataFetcher.__iter__") is None:
        return  # other code, such as the user's `train_dataloader`, is reading the sampler
    # A checkpoint from an epoch's last batch may not count that epoch as processed yet. Training
    # goes on with the next epoch, whose number is the count of those that have started.
    progress = loop.epoch_progress.current
    is_between_epochs = loop.epoch_loop.batch_progress.is_last_batch
    epoch = progress.started if is_between_epochs else progress.processed
    start.state_is_stale = is_between_epochs
    epochs.applied_early = None  # or `set_epoch` might ignore this call
    epochs.set_epoch(epoch)
    # Lightning trains on this pass in its first epoch, and after a resume. Otherwise it discards
    # the pass, and starts another after `set_epoch`.
    is_reloading = callers.find(fit_loop, "_FitLoop.on_advance_start") is not None
    if not is_reloading and (epoch == 0 or trainer.ckpt_path is not None):
        epochs.applied_early = epoch

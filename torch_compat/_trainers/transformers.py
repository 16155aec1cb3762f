"""Workarounds for the Hugging Face Trainer, which reads a loader's `len` only once.

Its loaders are Accelerate's, so the workarounds in `accelerate` apply as well.
"""

from torch_compat._trainers.call_stack import Callers, PassStart


def adjust_pass(callers: Callers, start: PassStart) -> None:
    if not start.trainer_calls:  # Accelerate is not calling, so this is not a Trainer's loader
        return
    if (trainer := callers.find("transformers.trainer", "Trainer.train")) is None:
        return
    start.shared_seed = trainer.args.seed
    if start.is_shortened_by_seek:
        raise RuntimeError(
            "the Trainer reads len once, so after this seek it would cut every later epoch short: "
            "resume with resume_from_checkpoint alone"
        )

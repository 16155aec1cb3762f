"""The HF Trainer reads `len` once. Its loaders are Accelerate's."""

from torch_compat._trainers.callers import Callers, PassStart


def meet(callers: Callers, start: PassStart) -> None:
    if not start.trainer_calls:  # so this is none of its loaders
        return
    if (trainer := callers.find("transformers.trainer", "Trainer.train")) is None:
        return
    start.shared_seed = trainer.args.seed
    if start.is_shortened:
        raise RuntimeError(
            "the Trainer reads len once, so after this seek it would cut every later epoch short: "
            "resume with resume_from_checkpoint alone"
        )

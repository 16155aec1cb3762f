"""Run alone or under torchrun: goes through the scripts and recipes, and writes what it saw."""

import json
import os
import sys
import time
import warnings
from pathlib import Path

import torch

import torch_compat as tc
from tests.torch_compat.trainers import recipes, scripts

if __name__ == "__main__":
    root = Path(sys.argv[1])
    warnings.filterwarnings("error", "torch_compat does not recognise")
    if scripts.WORLD > 1:
        torch.distributed.init_process_group("gloo")
        # On Python 3.11, a worker hangs if it is forked just as a gloo thread asks for the GIL.
        os.register_at_fork(before=lambda: time.sleep(0.05))
    results = {
        "torch": scripts.outcomes(torch.utils.data, root),
        "ours": scripts.outcomes(tc, root),
        "recipes": recipes.outcomes(root),
    }
    (root / f"{scripts.RANK}.json").write_text(json.dumps(results))

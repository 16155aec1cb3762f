"""DDP training that can be killed, and resumed on any number of ranks with nothing repeated.

Run: torchrun --nproc-per-node 2 examples/ddp_resume.py FOLDER [--crash-at STEP]
Each rank logs the items that it trains on to FOLDER.
"""

import argparse
import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, TensorDataset

import torch_compat as tc

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--crash-at", type=int)
options = parser.parse_args()
options.folder.mkdir(parents=True, exist_ok=True)
checkpoint = options.folder / "checkpoint.pt"

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
items = torch.arange(240)
dataset = TensorDataset(items, items[:, None] / 240)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
sampler = tc.WeightedRandomSampler(items + 1, num_samples=240, seed=0).shard()
loader = DataLoader(dataset, batch_size=8, sampler=sampler)

first_epoch = consumed = step = 0
if checkpoint.exists():
    parameters, first_epoch, consumed, step = torch.load(checkpoint)
    model.load_state_dict(parameters)
    sampler.seek(first_epoch, consumed)

with open(options.folder / f"rank-{rank}-of-{world}.log", "a", buffering=1) as log:
    for epoch in range(first_epoch, 2):
        sampler.set_epoch(epoch)
        for indices, inputs in loader:
            optimiser.zero_grad()
            (model(inputs) - inputs).square().mean().backward()
            optimiser.step()
            # Counted here, and not by the sampler, which a loader's workers run ahead of.
            step, consumed = step + 1, consumed + len(indices) * world
            print(step, *indices.tolist(), file=log)
            if step % 5 == 0 and rank == 0:
                torch.save(
                    (model.state_dict(), epoch, consumed, step),
                    partial := checkpoint.with_suffix(".tmp"),
                )
                partial.replace(checkpoint)
            if step == options.crash_at:
                os.kill(os.getpid(), signal.SIGKILL)
        consumed = 0
dist.destroy_process_group()

"""Running code in processes of its own."""

import os
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run(*arguments, **environment):
    """Run Python with these arguments, and return what it printed."""
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def run_code(code, **environment):
    return run("-c", textwrap.dedent(code), **environment)


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def torchrun(world, *arguments):
    place = f"--nproc-per-node={world}", "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    return run("-m", "torch.distributed.run", *place, *arguments, CUDA_VISIBLE_DEVICES="")

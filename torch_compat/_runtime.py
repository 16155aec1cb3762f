"""Running JAX inside a torch process without starting JAX's own backends.

Those would make every `fork` warn, and would take memory on every GPU. A private CPU client does
neither. It is only semi-public API, so this is the one place that names it.
"""

import functools
import os
from typing import Any

import jax
from jax.extend.backend import get_backend
from jaxlib import xla_client

_threads_are_lost = False


@functools.cache
def _private_device() -> Any:
    client: Any = xla_client.make_cpu_client(num_devices=1)
    return client.local_devices()[0]


def on_cpu() -> Any:
    """A context in which JAX computes on the private client."""
    if _threads_are_lost:
        raise RuntimeError(
            "torch_compat cannot compute in a process that was forked after JAX had run, as XLA "
            "would hang. Sample in the main process, or start workers with 'spawn' or 'forkserver'."
        )
    return jax.default_device(_private_device())


def _note_fork() -> None:
    global _threads_are_lost
    asked_for_a_backend = get_backend.cache_info().misses
    _threads_are_lost = bool(_private_device.cache_info().currsize or asked_for_a_backend)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)

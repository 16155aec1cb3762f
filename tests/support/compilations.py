"""Counting what XLA compiles."""

import contextlib

import jax.monitoring


@contextlib.contextmanager
def compilations():
    """A list that gets an entry for each program that is lowered in this context."""
    events = []

    def record(name, _seconds, **_details):
        if name.endswith("jaxpr_to_mlir_module_duration"):
            events.append(name)

    jax.monitoring.register_event_duration_secs_listener(record)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(record)

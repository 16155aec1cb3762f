"""Counting what XLA compiles."""

import contextlib

import jax.monitoring


@contextlib.contextmanager
def compilations():
    """A list that gets the name of each program that is lowered in this context."""
    events = []

    def record(name, _seconds, **details):
        if name.endswith("jaxpr_to_mlir_module_duration"):
            events.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(record)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(record)

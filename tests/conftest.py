import os

import hypothesis

# Read when JAX starts its backends, which no import does.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")

hypothesis.settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=25, database=None
)
hypothesis.settings.load_profile("quick")

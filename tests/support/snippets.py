"""Run the Python blocks of a Markdown page, in order and in one namespace."""

import re
import sys
from pathlib import Path


def run_page(path, with_torch=True):
    """Return how many blocks ran."""
    blocks = re.findall(r"(?ms)^```python\n(.*?)^```", Path(path).read_text())
    blocks = [block for block in blocks if with_torch or "torch" not in block]
    namespace = {"__name__": "snippet"}
    for block in blocks:
        exec(compile(block, str(path), "exec"), namespace)
    return len(blocks)


if __name__ == "__main__":
    sys.exit(0 if run_page(sys.argv[1], "--without-torch" not in sys.argv) else "no block ran")

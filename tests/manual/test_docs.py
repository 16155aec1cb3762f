"""The examples in the manual and in docstrings run."""

import doctest
import importlib

import jax
import pytest
import torch

import jaxsample
import torch_compat
from tests.support.programs import ROOT
from tests.support.snippets import run_page

pytestmark = pytest.mark.usefixtures("quick_compiles")
NAMES = {"jax": jax, "jnp": jax.numpy, "js": jaxsample, "tc": torch_compat, "torch": torch}


def containing(text, *patterns):
    paths = (path for pattern in patterns for path in sorted(ROOT.glob(pattern)))
    return [path.relative_to(ROOT) for path in paths if text in path.read_text()]


@pytest.mark.filterwarnings("ignore:os.fork")
@pytest.mark.parametrize("page", containing("```python", "README.md", "docs/*.md"), ids=str)
@pytest.mark.sweep
def test_page(page):
    assert run_page(ROOT / page)


@pytest.mark.parametrize(
    "path", containing(">>>", "jaxsample/**/*.py", "torch_compat/**/*.py"), ids=str
)
@pytest.mark.sweep
def test_docstrings(path):
    module = importlib.import_module(".".join(path.with_suffix("").parts))
    failed, attempted = doctest.testmod(module, globs=dict(NAMES))
    assert attempted and not failed

PYTHON ?= python3
# Pinned for development only: the package itself accepts older and newer releases.
TORCH ?= torch==2.13.0

.PHONY: demo test test-all lint docs bench gpu-report

demo: .venv-demo/installed
	.venv-demo/bin/python examples/demo.py

test: .venv/installed
	.venv/bin/pytest -n 2 --quick

test-all: .venv/installed
	.venv/bin/pytest -n 2

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

docs: .venv/installed
	.venv/bin/mkdocs build --strict

bench: .venv-bench/installed
	.venv-bench/bin/python -m benchmarks $(ARGS)

gpu-report: .venv-cuda/installed
	JAX_PLATFORMS=cpu .venv-cuda/bin/python -m benchmarks.gpu_report $(ARGS)

.venv-cuda/installed: pyproject.toml
	$(PYTHON) -m venv .venv-cuda
	.venv-cuda/bin/pip install --quiet --editable . "jax[cuda13]"
	touch $@

.venv-demo/installed: EXTRA = torch
.venv-bench/installed: EXTRA = bench
.venv/installed: EXTRA = dev

%/installed: pyproject.toml
	$(PYTHON) -m venv $*
	$*/bin/pip install --quiet "$(TORCH)" --editable ".[$(EXTRA)]"
	touch $@

# Every target does its own set-up. Only Python 3.11 to 3.13 and make are needed.
PYTHON ?= python3
OUT ?= out/demo
INSTALL = -m pip install --quiet --no-compile

.PHONY: demo test lint cluster parity comet

demo: .venv/installed
	.venv/bin/geomjax study --out="$(OUT)"

test: .venv/installed
	.venv/bin/python -m pytest -n 2 --dist=loadfile -m "not cluster"

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/pyright --pythonpath .venv/bin/python

# Four simulated devices, two processes over loopback, and a mock Slurm.
cluster: .venv/installed
	.venv/bin/python -m pytest -n 2 --dist=loadfile -m cluster

# PyTorch and transformers get an environment of their own, which shows that geomjax does without them.
parity: .venv-parity/installed
	XLA_FLAGS= .venv-parity/bin/python -m pytest -n 2 --dist=loadfile tests/parity

comet: .venv/installed .venv-comet/installed
	.venv/bin/python -m pytest tests/comet

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	.venv/bin/python $(INSTALL) --constraint constraints.txt --editable ".[test,lint]"
	touch $@

.venv-parity/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-parity
	.venv-parity/bin/python $(INSTALL) --constraint constraints.txt --editable ".[test,parity]"
	touch $@

.venv-comet/installed: tests/comet/requirements.txt
	$(PYTHON) -m venv .venv-comet
	.venv-comet/bin/python $(INSTALL) --requirement $<
	touch $@

# For benchmarks/speed.py.
.venv-lens/installed: benchmarks/lens-requirements.txt
	$(PYTHON) -m venv .venv-lens
	.venv-lens/bin/python $(INSTALL) --requirement $<
	touch $@

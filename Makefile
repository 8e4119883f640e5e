# Every target does its own set-up. Only Python 3.11 to 3.13 and make are needed.
PYTHON ?= python3
OUT ?= out/demo

.PHONY: demo test lint parity comet

demo: .venv/installed
	.venv/bin/geomjax study --out="$(OUT)"

test: .venv/installed
	.venv/bin/python -m pytest -n 2 --dist=loadfile

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/pyright --pythonpath .venv/bin/python

# PyTorch and transformers get an environment of their own, which shows that geomjax does without them.
parity: .venv-parity/installed
	XLA_FLAGS= .venv-parity/bin/python -m pytest tests/parity

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --constraint constraints.txt --editable ".[test,lint]"
	touch $@

.venv-parity/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-parity
	.venv-parity/bin/python -m pip install --quiet --constraint constraints.txt --editable ".[test,parity]"
	touch $@

# Every target does its own set-up. Only Python 3.11 to 3.13 and make are needed.
PYTHON ?= python3
OUT ?= out/demo
# Only the modules that get imported are compiled, and then once: some containers forbid keeping the result.
INSTALL = -m pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test slow lint cluster parity examples comet packaging faults docs newest oldest

demo: .venv/installed
	.venv/bin/geomjax study --out="$(OUT)"

test: .venv/installed
	.venv/bin/python -m pytest -n 2 --dist=loadfile -m "not slow and not cluster"

# Training, whole commands, and what earlier releases stored.
slow: .venv/installed
	.venv/bin/python -m pytest -n 2 --dist=loadfile -m "slow and not cluster"

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/pyright --pythonpath .venv/bin/python

# Four simulated devices, two processes over loopback, a mock Slurm, and studies that are killed.
cluster: .venv/installed
	.venv/bin/python -m pytest -n 2 --dist=loadfile -m cluster

# PyTorch and transformers get an environment of their own, which shows that geomjax does without them.
parity: .venv-parity/installed
	XLA_FLAGS= .venv-parity/bin/python -m pytest -n 2 --dist=loadfile tests/parity

# The manual's examples, run by the installed wheel in a folder without the source.
# transformers makes the tiny models that stand in for real ones.
examples: .venv-parity/installed
	rm -rf build
	away=$$(mktemp -d) && trap 'rm -rf "$$away"' EXIT && \
	.venv-parity/bin/python $(INSTALL) --no-deps --target="$$away" . && \
	cp -R README.md CHANGELOG.md pyproject.toml docs examples tests "$$away" && cd "$$away" && \
	"$(CURDIR)/.venv-parity/bin/python" -m pytest -n 2 --dist=worksteal tests/examples

# The two pages of reference that come from the flags and the docstrings.
docs: .venv/installed
	.venv/bin/python -m docs.reference

# Plants 30 faults in a copy of the checkout, and fails if the tests miss one.
faults: .venv/installed
	.venv/bin/python -m tests.faults

# The wheel and a git URL, each installed away from the checkout.
packaging: .venv/installed
	.venv/bin/python -m pytest tests/install

# The quick and slow tests on the newest version of every library: make newest PYTHON=python3.13
newest:
	$(PYTHON) -m venv --clear .venv-newest
	.venv-newest/bin/python $(INSTALL) --editable ".[test]"
	.venv-newest/bin/python -m pytest -n 2 --dist=loadfile -m "not cluster"

# The same tests with every lower bound in pyproject.toml as the exact version. TESTS=... chooses among them.
oldest:
	$(PYTHON) -m venv --clear .venv-oldest
	grep -o '"[^" ]*>=[0-9.]*"' pyproject.toml | grep -v -e '">=' -e setuptools -e lm-eval | tr -d '"' | sed 's/>=/==/' > .venv-oldest/bounds.txt
	.venv-oldest/bin/python $(INSTALL) --requirement .venv-oldest/bounds.txt --editable ".[test]"
	.venv-oldest/bin/python -m pytest -n 2 --dist=loadfile -m "not cluster" $(TESTS)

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

# The benchmarks' peers, whose requirements clash: .venv-lens/installed and .venv-relational/installed.
.venv-%/installed: benchmarks/%-requirements.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(INSTALL) --requirement $<
	touch $@

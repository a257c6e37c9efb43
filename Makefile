# Each target builds the virtual environments that it needs, under .venv/.

PYTHON ?= python3
PYTEST_ARGS ?= -n 2 --dist worksteal
# Anything else whose absence should fail the tests rather than skip some, such as fashion_mnist.
REQUIRE ?=

# Packages are compiled as they are first imported, and the tests start many processes.
unexport PYTHONDONTWRITEBYTECODE

# Test processes run side by side, and OpenMP threads that share a core spin on each other.
PYTEST = OMP_NUM_THREADS=1 $(<D)/bin/python -m pytest -q $(PYTEST_ARGS)

.PHONY: demo environments test test-mxnet test-current lint benchmark

demo: .venv/demo/.ready
	.venv/demo/bin/python examples/digits.py

environments: .venv/mxnet/.ready .venv/current/.ready

test: test-mxnet test-current

test-mxnet: .venv/mxnet/.ready
	MODTRAIN_TEST_REQUIRE=mxnet,dali,$(REQUIRE) $(PYTEST)

test-current: .venv/current/.ready
	MODTRAIN_TEST_REQUIRE=dali,jax,$(REQUIRE) $(PYTEST) -m "not once"

lint: .venv/current/.ready
	.venv/current/bin/ruff check .
	.venv/current/bin/ruff format --check .
	.venv/current/bin/mypy
	.venv/current/bin/lint-imports

benchmark: environments
	.venv/mxnet/bin/python benchmarks/fit.py
	.venv/current/bin/python benchmarks/fit.py --torch --flax
	.venv/mxnet/bin/python benchmarks/fit.py --profile
	.venv/mxnet/bin/python benchmarks/loader.py

.venv/%/.ready: requirements/%.txt requirements/common.txt pyproject.toml
	$(PYTHON) -m venv .venv/$*
	.venv/$*/bin/python -m pip install --quiet --no-compile --requirement $< --editable .
	touch $@

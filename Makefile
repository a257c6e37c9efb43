# Each target builds the virtual environments that it needs, under .venv/.

PYTHON ?= python3
PYTEST_ARGS ?= -n 2 --dist worksteal
# Anything else whose absence should fail the tests rather than skip some, such as fashion_mnist.
REQUIRE ?=

# Packages are compiled as they are first imported, and the tests start many processes.
unexport PYTHONDONTWRITEBYTECODE

# $(call pytest,ENVIRONMENT,WHAT IT MUST HAVE). Test processes run side by side, and OpenMP threads
# that share a core spin on each other.
pytest = MODTRAIN_TEST_REQUIRE="$(2) $(REQUIRE)" OMP_NUM_THREADS=1 \
	.venv/$(1)/bin/python -m pytest -q $(PYTEST_ARGS)

.PHONY: demo docs environments lint benchmark gpu-report
.PHONY: test test-quick test-mxnet test-current test-gpu test-newest test-oldest

demo: .venv/demo/.ready
	.venv/demo/bin/python examples/digits.py

environments: .venv/mxnet/.ready .venv/current/.ready

# With -j2, the second environment is installed while the first is tested. Suites take turns.
test: test-mxnet .venv/current/.ready
	$(MAKE) -j1 test-current test-gpu

test-quick: .venv/mxnet/.ready
	$(call pytest,mxnet,mxnet) -m "not gpu" tests/module tests/training tests/parallel

test-mxnet: .venv/mxnet/.ready
	$(call pytest,mxnet,mxnet dali model_graphs) -m "not gpu and (once or mxnet or not pytorch_models)"

test-current: .venv/current/.ready
	$(call pytest,current,dali jax model_graphs model_zoo onnx) -m "not gpu and not once"

# On real GPUs if these environments' PyTorch sees any, and else on simulated ones.
test-gpu: environments
	$(call pytest,mxnet,mxnet dali model_graphs) -m gpu
	$(call pytest,current,dali jax model_zoo) -m "gpu and (dali or jax or model_zoo) and not once"

# Outside CI. The first takes what a fresh install would take today, and so is built anew.
test-newest:
	rm -rf .venv/newest
	$(MAKE) .venv/newest/.ready
	$(call pytest,newest,dali jax model_zoo) -m "not gpu"
	$(call pytest,newest,dali jax model_zoo) -m gpu

test-oldest: PYTHON = python3.10
test-oldest: .venv/oldest/.ready
	$(call pytest,oldest,mxnet dali) -m "not gpu"
	$(call pytest,oldest,mxnet dali) -m gpu

# With the Python and the packages that the machine has. ARGS=--help lists the parts.
gpu-report:
	$(PYTHON) benchmarks/gpu_report.py $(ARGS)

lint: .venv/current/.ready
	.venv/current/bin/ruff check .
	.venv/current/bin/ruff format --check .
	.venv/current/bin/mypy
	.venv/current/bin/lint-imports

# A missing docstring or a broken link is a warning, and a warning fails.
docs: .venv/current/.ready
	.venv/current/bin/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs . build/site
	@echo "Open build/site/index.html"

benchmark: environments
	.venv/current/bin/python benchmarks/fit.py --published --torch-compile
	.venv/current/bin/python benchmarks/fit.py --published --torch-compile --precision bfloat16
	.venv/current/bin/python benchmarks/fit.py --predict
	.venv/mxnet/bin/python benchmarks/fit.py --torch-compile
	.venv/mxnet/bin/python benchmarks/fit.py --mxnet-engine
	.venv/mxnet/bin/python benchmarks/fit.py --gluon
	.venv/current/bin/python benchmarks/fit.py --torch --flax
	.venv/current/bin/python benchmarks/fit.py --published --profile
	.venv/mxnet/bin/python benchmarks/fit.py --profile
	.venv/mxnet/bin/python benchmarks/loader.py
	.venv/current/bin/python benchmarks/workers.py
	.venv/current/bin/python benchmarks/peak_memory.py
	.venv/current/bin/python benchmarks/state_memory.py

.venv/%/.ready: requirements/%.txt requirements/common.txt pyproject.toml
	$(PYTHON) -m venv .venv/$*
	.venv/$*/bin/python -m pip install --quiet --no-compile --requirement $< --editable .
	cp tests/quick_start.pth .venv/$*/lib/python3*/site-packages/
	touch $@

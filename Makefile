# Only the `heal` extra, which the tests use, needs the version in .python-version. The demo also runs on 3.15.
PREFERRED_PYTHON := python$(file < .python-version)
PYTHON ?= $(shell $(PREFERRED_PYTHON) -c '' 2>/dev/null && echo $(PREFERRED_PYTHON) || echo python3.15)
BIN := .venv/bin
RUNTIME_INSTALLED := .venv/runtime-installed
INSTALLED := .venv/installed

.PHONY: install demo lint test test-browser test-system soak bench bench-full bench-nnunet

install: $(INSTALLED)

$(RUNTIME_INSTALLED): .python-version pyproject.toml constraints.txt package-lock.json
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --only-binary :all: --editable .
	touch $@

$(INSTALLED): $(RUNTIME_INSTALLED)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(RUNTIME_INSTALLED)
	$(BIN)/sfada demo

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Each test process gets one thread, because PyTorch's threads spin while they wait for a core.
test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

test-browser: install
	$(BIN)/pytest -m browser

# MONAI Label's client, without the server's dependencies. It imports cgi, which Python no longer has.
# With --upgrade, pip would replace the package by the wheel's data directory of the same name.
.venv/monai-label: $(INSTALLED)
	rm -rf $@
	$(BIN)/pip install --quiet --constraint constraints.txt --no-deps --target $@ monailabel legacy-cgi
	touch $@

# The benchmarks' peer. MONAI needs torch.jit.interface, which PyTorch 2.16 removed.
.venv/peers: $(INSTALLED)
	$(BIN)/pip install --quiet --no-deps --no-compile --upgrade --target $@ monai==1.6.2 torch==2.15.0
	touch $@

test-system: install .venv/monai-label .venv/peers
	$(BIN)/pytest -m system

soak: install
	$(BIN)/pytest -m soak -s

bench bench-full: install .venv/peers
	$(BIN)/python -m benchmarks $(if $(filter bench-full,$@),--full)

# nnU-Net and those of its dependencies that sfada lacks. 2.9 needs batchgeneratorsv2 0.3.10 and is untested.
.venv/nnunet: $(INSTALLED)
	$(BIN)/pip install --quiet --no-deps --upgrade --target $@ nnunetv2==2.8.1 acvl-utils==0.2.8 \
		batchgenerators==0.25.6 batchgeneratorsv2==0.3.6 blosc2==4.18.0 connected-components-3d==4.1.1 \
		dynamic-network-architectures==0.4.6 einops==0.8.2 graphviz==0.21 msgpack==1.2.4 ndindex==1.11.0 \
		pandas==3.1.2 seaborn==0.13.2 yacs==0.1.8
	touch $@

bench-nnunet: install .venv/nnunet
	PYTHONPATH=.venv/nnunet $(BIN)/python -m benchmarks.nnunet $(ARGS)

# Each target installs what it needs into $(VENV), and again only when the dependencies change.
VENV ?= .venv
ARGS ?=
# faiss-gpu has wheels for Linux x86-64 alone.
FAISS ?= $(shell [ "$$(uname -sm)" = "Linux x86_64" ] && nvidia-smi -L 2>/dev/null | grep -q '^GPU' \
	&& echo faiss-gpu || echo faiss-cpu)
# uv finds or downloads the interpreter. Without a uv on PATH, one is installed into .uv.
UV ?= $(or $(shell command -v uv),.uv/bin/uv)

PYTHON ?= >=3.14.2,==$(file <.python-version).*
BIN := $(VENV)/bin
INSTALL := $(UV) pip install --python $(BIN)/python --compile-bytecode -c constraints.txt
INSTALLED := $(VENV)/installed-$(FAISS)

.PHONY: run test lint gpu-check test-wheel constraints

run: $(INSTALLED)
	$(BIN)/latenthive run $(ARGS)

test: $(INSTALLED)-dev
	$(BIN)/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: $(INSTALLED)-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python

gpu-check: $(INSTALLED)-dev
	$(BIN)/python -m pytest -q tests/gpu tests/engine/test_fused_forward.py tests/bank/test_vector_index.py
	$(BIN)/python benchmarks/gpu.py $(ARGS)

# The extras hold some of Ray's dependencies at old releases, so this tests the set that users get.
test-wheel: | $(UV)
	UV='$(abspath $(UV))' PYTHON='$(PYTHON)' .ci/test-wheel

constraints: | $(UV)
	$(UV) pip compile -q pyproject.toml --extra dev --python '$(PYTHON)' --upgrade --no-header --no-annotate -o constraints.txt

# Run outside the checkout, where a version manager would apply .python-version to python3.
.uv/bin/uv:
	cd / && python3 -m venv '$(CURDIR)/.uv'
	.uv/bin/python -m pip install -q uv

# An environment on another Python is replaced. Both builds of FAISS install into one directory, so only one may remain.
define install
	$(BIN)/python -V 2>/dev/null | grep -qF ' $(file <.python-version).' || $(UV) venv -q --clear --python '$(PYTHON)' $(VENV)
	rm -f $(VENV)/installed-*
	$(UV) pip uninstall -q --python $(BIN)/python faiss-cpu faiss-gpu
	$(INSTALL) -e '$(1)'
	$(if $(filter faiss-gpu,$(FAISS)),$(UV) pip uninstall --python $(BIN)/python faiss-cpu && $(INSTALL) faiss-gpu)
	touch $(INSTALLED) $@
endef

$(INSTALLED): pyproject.toml constraints.txt .python-version | $(UV)
	$(call install,.)

$(INSTALLED)-dev: pyproject.toml constraints.txt .python-version | $(UV)
	$(call install,.[dev])

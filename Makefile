# Each target installs what it needs into .venv the first time, and again when pyproject.toml changes.
# PYTHON=python3.13 names the interpreter for a new environment, and VENV= another folder for it.
#
#   make demo [IMAGE=photo.jpg]
#   make test [SLOW=1] [PYTEST_ARGS="-k atomics"]
#   make lint
#   make api              rewrites the listing of public names, tests/release/api.txt
#   make check-install    installs a wheel and a git URL into clean environments, and uses them
#   make bench [ROWS="mandelbrot saxpy"]   prints a table, and draws benchmarks.png

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# The wheels to use, 12 or 13, or nothing without a usable NVIDIA GPU. CUDA 13 dropped the cards
# before compute capability 7.5, whatever their driver.
DRIVER := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Z ]*Version: *\([0-9]*\).*/\1/p' | head -n 1)
OLD_CARD = $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | grep -E '^([1-6]\.|7\.[0-4])')
CUDA_MAJOR ?= $(if $(filter-out 10 11,$(DRIVER)),$(if $(filter 12,$(DRIVER))$(OLD_CARD),12,13))

# The stamp files of these extras, and of the GPU's.
extras = $(addprefix $(VENV)/installed-,$(1) $(addprefix cuda,$(CUDA_MAJOR)))

.PHONY: demo test lint api check-install bench
.NOTPARALLEL:

# The shell reads IMAGE, so that spaces and quotes in a file name survive.
demo: $(call extras,demo)
	@$(BIN)/python examples/denoise.py $(if $(IMAGE),-- "$$IMAGE")

test: $(call extras,dev nvrtc$(or $(CUDA_MAJOR),13))
	$(BIN)/python -m pytest -n auto $(if $(SLOW),,-m "not slow") $(PYTEST_ARGS)

lint: $(call extras,dev)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

api: $(call extras,dev)
	$(BIN)/python -m tests.release.api tests/release/api.txt

check-install: $(call extras,dev)
	$(BIN)/python -m tests.release.installing

bench: $(call extras,benchmarks)
	$(BIN)/python -m benchmarks --chart benchmarks.png $(or $(ROWS),cpu gpu)

# pip leaves an editable install without bytecode, and under PYTHONDONTWRITEBYTECODE each new process would pay for that.
$(VENV)/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[$*]'
	@$(BIN)/python -m compileall -q kernelpy tensor tests/support
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("kernelpy needs Python 3.11 or newer: name one, as in make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

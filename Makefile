PYTHON ?= python3
BIN := .venv/bin
OPENCL := build/opencl
PYTEST := PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/pytest -n auto
KERNELS := $(shell find fusion_pass/kernels -name '*.cpp' -o -name '*.h' -o -name '*.cuh')

.PHONY: demo test test-f16 opencl lint format bench clean

demo: .venv/cpu.stamp
	$(BIN)/fusion-pass demo

# Tests of the OpenCL kernel use the stand-in from `make opencl`, or a real GPU, or are skipped.
test: .venv/cpu.stamp .venv/dev.stamp
	[ ! -f $(OPENCL)/pocl.env ] || . $(OPENCL)/pocl.env; $(PYTEST)

test-f16: .venv/cpu.stamp .venv/dev.stamp $(OPENCL)/intel.env
	. $(OPENCL)/intel.env; $(PYTEST) tests/openvino -m gpu_f16

opencl: $(OPENCL)/pocl.env

$(OPENCL)/pocl.env: tools/opencl/install tools/opencl/layer.c
	tools/opencl/install pocl

$(OPENCL)/intel.env: $(OPENCL)/pocl.env
	PYTHON=$(PYTHON) tools/opencl/install intel

lint: .venv/cpu.stamp .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(KERNELS) tools/bench/*.cpp tools/opencl/*.c

format: .venv/dev.stamp
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(KERNELS) tools/bench/*.cpp tools/opencl/*.c

bench: .venv/cpu.stamp .venv/bench.stamp
	$(BIN)/python -m tools.bench kernels

clean:
	rm -rf .venv build dist

$(BIN)/python:
	$(PYTHON) -m venv .venv

# One stamp for each extra. The build folder is kept, so only changed kernels compile again.
.venv/%.stamp: pyproject.toml CMakeLists.txt $(KERNELS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]" --config-settings=build-dir=build/editable
	touch $@

PYTHON ?= python3
BIN := .venv/bin
DEV := dev,genai
OPENCL := build/opencl
PYTEST := OPENBLAS_NUM_THREADS=1 PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/pytest -n auto --dist worksteal
KERNELS := $(shell find fusion_pass/kernels -name '*.cpp' -o -name '*.h' -o -name '*.cuh')
OTHER_C := $(shell find fusion_pass/bundle tools -name '*.cpp' -o -name '*.[ch]')

.PHONY: demo test test-all test-f16 test-oldest test-install wheel opencl onnxruntime lint format bench clean

demo: .venv/cpu.stamp
	$(BIN)/fusion-pass demo

# Tests of the OpenCL kernel use the stand-in from `make opencl`, or a real GPU, or are skipped.
# Those that build a bundle for ONNX Runtime need `make onnxruntime`, or ONNXRUNTIME_ROOT.
test: .venv/cpu.stamp .venv/dev.stamp
	[ ! -f $(OPENCL)/pocl.env ] || . $(OPENCL)/pocl.env; $(PYTEST)

# `make test` takes a fixed sample of the largest families of cases. This takes all of them,
# and runs the examples in their hosts, on models that it downloads. Those get a process of their
# own, since PyTorch's import of Triton crashes in one that has loaded PoCL.
test-all: .venv/cpu.stamp .venv/dev.stamp .venv/hosts.stamp
	[ ! -f $(OPENCL)/pocl.env ] || . $(OPENCL)/pocl.env; $(PYTEST) --sweep --ignore tests/test_examples.py
	$(PYTEST) --sweep -n 0 tests/test_examples.py

test-f16: .venv/cpu.stamp .venv/dev.stamp $(OPENCL)/intel.env
	. $(OPENCL)/intel.env; $(PYTEST) tests/formats/openvino tests/cli -m gpu_f16

# The oldest ONNX Runtime that pyproject.toml admits shadows the installed one. TESTS may narrow it.
test-oldest: .venv/cpu.stamp .venv/dev.stamp build/oldest
	PYTHONPATH="$(CURDIR)/build/oldest" $(PYTEST) $(TESTS)

test-install: | $(BIN)/python
	PYTHON=$(PYTHON) tools/check_install

wheel: build/manylinux
	PYTHON=$(PYTHON) tools/build_wheel $<

build/manylinux:
	micromamba create --quiet --yes --prefix "$(CURDIR)/$@" --channel conda-forge \
	  gxx_linux-64=12 sysroot_linux-64=2.28

build/oldest: pyproject.toml | $(BIN)/python
	rm -rf $@
	$(BIN)/python -m pip install --quiet --target $@ \
	  "onnxruntime==$$(sed -n 's/^cpu = .*>=\([0-9.]*\).*/\1/p' pyproject.toml)"

onnxruntime: build/onnxruntime

build/onnxruntime:
	micromamba create --quiet --yes --prefix "$(CURDIR)/$@" --channel conda-forge \
	  'onnxruntime-cpp>=1.23=*cpu'

opencl: $(OPENCL)/pocl.env

$(OPENCL)/pocl.env: tools/opencl/install tools/opencl/layer.c
	tools/opencl/install pocl

$(OPENCL)/intel.env: $(OPENCL)/pocl.env
	PYTHON=$(PYTHON) tools/opencl/install intel

lint: .venv/cpu.stamp .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	@$(BIN)/clang-format --dry-run --Werror $(KERNELS) $(OTHER_C)

format: .venv/dev.stamp
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(KERNELS) $(OTHER_C)

bench: .venv/cpu.stamp .venv/bench.stamp
	$(BIN)/python -m tools.bench kernels

clean:
	rm -rf .venv build dist

$(BIN)/python:
	$(PYTHON) -m venv .venv

# One stamp for each extra. The build folder is kept, so only changed kernels compile again.
.venv/%.stamp: pyproject.toml CMakeLists.txt fusion_pass/op/operands.txt $(KERNELS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$(subst dev,$(DEV),$*)]" --config-settings=build-dir=build/editable
	touch $@

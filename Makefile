PYTHON ?= python3
BIN := .venv/bin
KERNELS := $(shell find fusion_pass/kernels -name '*.cpp' -o -name '*.h')

.PHONY: demo test lint format bench clean

demo: .venv/cpu.stamp
	$(BIN)/fusion-pass demo

test: .venv/cpu.stamp .venv/dev.stamp
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/pytest -n auto

lint: .venv/cpu.stamp .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(KERNELS) tools/bench/*.cpp

format: .venv/dev.stamp
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(KERNELS) tools/bench/*.cpp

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

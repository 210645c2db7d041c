PYTHON ?= python3
BIN := .venv/bin
# Tests and benchmarks start many processes, which would each compile their imports again.
unexport PYTHONDONTWRITEBYTECODE

# Installing compiles these.
KERNELS := $(wildcard src/fedmocha/kernels/source/*.py) deploy/build_kernels.py
PLATFORMS := manylinux_2_28_x86_64 manylinux_2_28_aarch64 win_amd64

.PHONY: demo test lint test-slow test-containers bench protos kernels wheels

demo: .venv/user
	$(BIN)/fedmocha demo

test: lint
	$(BIN)/pytest -n 2 --dist worksteal

lint: .venv/developer
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

test-slow: .venv/developer
	$(BIN)/pytest -m slow -rfEs

test-containers: .venv/developer
	$(BIN)/pytest -m containers

bench: .venv/developer
	$(BIN)/python -m benchmarks $(ONLY)

protos: .venv/developer
	$(BIN)/python protos/generate.py

kernels: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable .

wheels: | $(BIN)/python
	for platform in $(PLATFORMS); do \
	    FEDMOCHA_PLATFORM=$$platform $(BIN)/python -m pip wheel --quiet --no-deps -w dist . || exit; \
	done

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/user: pyproject.toml $(KERNELS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[all]'
	touch $@

.venv/developer: pyproject.toml $(KERNELS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[dev]'
	touch $@ .venv/user

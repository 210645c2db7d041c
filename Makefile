PYTHON ?= python3
BIN := .venv/bin
# Tests and benchmarks start many processes, which would each compile their imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint test-slow test-containers bench protos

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

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/user: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[all]'
	touch $@

.venv/developer: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[dev]'
	touch $@ .venv/user

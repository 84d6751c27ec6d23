# See docs/development.md. The longer recipes are scripts in hack/.
.DEFAULT_GOAL := help
.PHONY: help run demo check test setup lint bench soak test-gpu bench-gpu generate pin push

BIN := .venv/bin
# .venv keeps its Python until another is named.
PYTHON ?= $(shell $(BIN)/python -c '' 2>/dev/null && echo $(BIN)/python || echo python3)
INSTALL_INTO_VENV = command -v $(firstword $(PYTHON)) >/dev/null || \
	{ echo "$(PYTHON) is not installed: name a Python from 3.11 to 3.14, as in make $@ PYTHON=python3.13" >&2; exit 1; }; \
	$(PYTHON) hack/install.py
SCRIPTS = .ci/run $(shell grep -rlE '^(.!/usr/bin/env bash|. shellcheck shell=)' hack)

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "make %-9s %s\n", $$1, $$2}' Makefile

run: ## Train the example on this machine, with no cluster
	@$(INSTALL_INTO_VENV) trainer
	$(BIN)/mnist-train -f examples/mnisttraining.yaml

demo: ## Train the example on a throwaway Kubernetes node
	@hack/demo

check: lint ## Lint, check types and run the unit tests
	$(BIN)/pytest tests/unit

test: ## Lint, check types and run every test
	@hack/test

setup: ## Install everything into .venv, editable
	@$(INSTALL_INTO_VENV) everything

lint: setup ## Check style, types, layers and shell scripts
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/shellcheck --external-sources --source-path=SCRIPTDIR:hack $(SCRIPTS)

bench: setup ## Run the benchmarks, and leave the throwaway node down
	@hack/bench

soak: setup ## Disturb 300 generated scripts, and inject 1,300 faults into runs
	@hack/soak

test-gpu: ## Test the CUDA path on one GPU
	@hack/gpu test

bench-gpu: test-gpu ## Those tests, then the benchmarks of training and of saves on the GPUs
	@hack/gpu bench

generate: setup ## Write the generated files again
	$(BIN)/python -m hack.generate

pin: ## Pin the images' dependencies at their newest versions
	@$(INSTALL_INTO_VENV) pip
	$(BIN)/python hack/pin.py

# Handed over as typed, and through the environment, so that neither make nor a shell expands them.
override REGISTRY := $(value REGISTRY)
override TAG := $(value TAG)
export REGISTRY TAG
push: ## Build the images and push them to REGISTRY
	@hack/push

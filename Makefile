# See docs/development.md. The longer recipes are scripts in hack/.
.DEFAULT_GOAL := help
.PHONY: help run demo test setup lint bench test-gpu bench-gpu generate pin push

PYTHON ?= python3
BIN := .venv/bin
PIP_INSTALL := $(BIN)/python -m pip install --quiet --requirement requirements/torch.txt
SCRIPTS = .ci/run $(shell grep -rlE '^(.!/usr/bin/env bash|. shellcheck shell=)' hack)

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "make %-9s %s\n", $$1, $$2}' Makefile

run: .venv/.trainer ## Train the example on this machine, with no cluster
	$(BIN)/mnist-train -f examples/mnisttraining.yaml

demo: ## Train the example on a throwaway Kubernetes node
	@hack/demo

test: ## Lint, check types and run every test
	@hack/test

setup: .venv/.everything ## Install everything into .venv, editable

lint: setup ## Check style, types, layers and shell scripts
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/shellcheck --external-sources --source-path=SCRIPTDIR:hack $(SCRIPTS)

bench: setup ## Run the benchmarks, and leave the throwaway node down
	@hack/bench

test-gpu: ## Test both engines and resume on this machine's GPUs
	@hack/gpu test

bench-gpu: test-gpu ## Those tests, then the training benchmarks on the GPUs
	@hack/gpu bench

generate: setup ## Write the generated files again
	$(BIN)/python -m hack.generate

pin: $(BIN)/python ## Pin the images' dependencies at their newest versions
	$(BIN)/python hack/pin.py

# Handed over as typed, and through the environment, so that neither make nor a shell expands them.
override REGISTRY := $(value REGISTRY)
override TAG := $(value TAG)
export REGISTRY TAG
push: ## Build both images and push them to REGISTRY
	@hack/push

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "Python 3.11 or newer is needed: name one, as in make PYTHON=python3.12" >&2; exit 1; }
	@$(PYTHON) -m venv .venv || \
		{ rm -rf .venv; echo "could not create .venv: on Debian and Ubuntu, install python3-venv" >&2; exit 1; }

.venv/.trainer: pyproject.toml requirements/torch.txt | $(BIN)/python
	@echo "==> installing the trainer into .venv (torch takes a minute or more)"
	$(PIP_INSTALL) --editable '.[trainer]'
	@touch $@

.venv/.everything: pyproject.toml requirements/torch.txt requirements/constraints.txt | $(BIN)/python
	@echo "==> installing everything into .venv (torch takes a minute or more)"
	$(PIP_INSTALL) --constraint requirements/constraints.txt --editable '.[trainer,deepspeed,operator,dev]'
	@touch $@ .venv/.trainer

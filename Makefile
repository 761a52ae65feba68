# make train CONFIG=name STRATEGY=ddp DEVICES=2 ACCELERATOR=cpu ARGS="trainer.max_epochs=1"
# PYTHON=/path/to/python uses that environment as it is, instead of .venv.

ifeq ($(OS),Windows_NT)
SYSTEM_PYTHON ?= python
VENV_PYTHON := .venv/Scripts/python.exe
SEPARATOR := ;
else
SYSTEM_PYTHON ?= python3
VENV_PYTHON := .venv/bin/python
SEPARATOR := :
endif

ifeq ($(PYTHON),)
RUN := "$(VENV_PYTHON)"
needs = .venv/installed-$(1)
else
RUN := "$(PYTHON)"
export PYTHONPATH := $(CURDIR)/src$(if $(PYTHONPATH),$(SEPARATOR)$(PYTHONPATH))
endif

PACKAGE := groundrod
SETTINGS = $(strip $(if $(CONFIG),"$(CONFIG)") \
	$(if $(STRATEGY),"trainer.strategy=$(STRATEGY)") \
	$(if $(DEVICES),"trainer.devices=$(DEVICES)") \
	$(if $(ACCELERATOR),"trainer.accelerator=$(ACCELERATOR)"))

.PHONY: help install train plan test lint

help:
	@echo make train, plan, test, lint or install. README.md lists the variables.

install: $(call needs,$(or $(EXTRA),dev))

train plan: $(if $(findstring a3c_pong,$(CONFIG)),$(call needs,atari))  # only: a3c
train plan: $(call needs,base)
	@$(RUN) -m $(PACKAGE) $@ $(SETTINGS) $(ARGS)

test: $(call needs,dev)
	$(RUN) -m pytest $(ARGS)

lint: $(call needs,dev)
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy

.venv/installed-%: pyproject.toml
	$(SYSTEM_PYTHON) scripts/install.py $*

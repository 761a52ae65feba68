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
INTERPRETER := "$(VENV_PYTHON)"
needs = .venv/installed-$(1)
else
INTERPRETER := "$(PYTHON)"
export PYTHONPATH := $(CURDIR)/src$(if $(PYTHONPATH),$(SEPARATOR)$(PYTHONPATH))
endif

PACKAGE := groundrod
SETTINGS = $(strip $(if $(CONFIG),"$(CONFIG)") \
	$(if $(STRATEGY),"trainer.strategy=$(STRATEGY)") \
	$(if $(DEVICES),"trainer.devices=$(DEVICES)") \
	$(if $(ACCELERATOR),"trainer.accelerator=$(ACCELERATOR)"))

.PHONY: help install train plan resume eval doctor test lint

help:
	@echo make train, plan, resume, eval, doctor, test, lint or install. README.md lists the variables.

install: $(call needs,$(or $(EXTRA),dev))

train plan: $(if $(findstring a3c_pong,$(CONFIG)),$(call needs,atari))  # only: a3c
train plan: $(call needs,base)
	@$(INTERPRETER) -m $(PACKAGE) $@ $(SETTINGS) $(ARGS)

resume eval doctor: $(call needs,base)
	@$(INTERPRETER) -m $(PACKAGE) $@ $(if $(RUN),"$(RUN)") $(SETTINGS) $(ARGS)

test: $(call needs,dev)
	$(INTERPRETER) -m pytest $(ARGS)

lint: $(call needs,dev)
	$(INTERPRETER) -m ruff check .
	$(INTERPRETER) -m ruff format --check .
	$(INTERPRETER) -m mypy

.venv/installed-%: pyproject.toml
	$(SYSTEM_PYTHON) scripts/install.py $*

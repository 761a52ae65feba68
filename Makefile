# make train CONFIG=name STRATEGY=ddp DEVICES=2 ACCELERATOR=cpu ARGS="trainer.max_epochs=1"
# make train SCRIPT="train.py --lr 0.1" runs a script of yours in place of a config.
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

# A variable's text reaches the command as it was typed: neither make nor the shell expands it.
unexport ARGS CONFIG FILE INPUT OUTPUT RUN SCRIPT
typed = $(if $(filter file,$(origin $(1))),$($(1)),$(value $(1)))
ifeq ($(SHELL),sh.exe)  # Windows, where make has found no sh and uses cmd
quoted = "$(subst ",\",$(1))"
else
quoted = "$(subst `,\`,$(subst $$,\$$,$(subst ",\",$(subst \,\\,$(1)))))"
endif
given = $(if $(call typed,$(1)), $(call quoted,$(2)$(call typed,$(1))))
# For a name that the environment may hold for other reasons.
on_line = $(if $(filter command,$(origin $(1))),$(call given,$(1),$(2)))
# The command splits an ARGS that has a $ in it. One with make's own $$ is left to make.
has_dollar = $(if $(findstring $$$$,$(call typed,ARGS)),,$(findstring $$,$(call typed,ARGS)))
WORDS = $(if $(has_dollar),$(call given,ARGS,--words=),$(ARGS))
SETTINGS = $(call given,CONFIG)$(call given,STRATEGY,trainer.strategy=)$(MACHINE)
MACHINE = $(call given,DEVICES,trainer.devices=)$(call given,ACCELERATOR,trainer.accelerator=)

.PHONY: help install train plan check tune doctor resume replay eval predict export sweep repeat submit cancel runs compare prune new update lock test lint

help:
	@echo make train, plan, check, tune, doctor, resume, replay, eval, predict, export, sweep, repeat, submit, cancel, runs, compare, prune, new, update, lock, test, lint or install.
	@echo docs/config.md lists the variables.

install: $(call needs,$(or $(EXTRA),dev))

train plan check tune repeat: $(if $(findstring a3c_pong,$(value CONFIG)),$(call needs,atari))  # only: a3c
train plan check tune repeat: $(if $(findstring a3c_continuous,$(value CONFIG)),$(call needs,mujoco))  # only: a3c
train plan check repeat: $(call needs,base)
	@$(INTERPRETER) -m $(PACKAGE) $@$(SETTINGS) $(WORDS)$(call on_line,SCRIPT,--script=)

tune: $(call needs,base)
	@$(INTERPRETER) -m $(PACKAGE) $@$(SETTINGS)$(call on_line,OUTPUT,--output=) $(WORDS)$(call on_line,SCRIPT,--script=)

resume eval: $(call needs,base)
	@$(INTERPRETER) -m $(PACKAGE) $@$(call given,RUN)$(SETTINGS) $(WORDS)

replay: $(call needs,base)
	@$(INTERPRETER) -m $(PACKAGE) $@$(call given,RUN)$(call given,ACCELERATOR,trainer.accelerator=)$(call on_line,STEP,--step=) $(WORDS)

export: $(call needs,$(if $(findstring onnx,$(call on_line,FORMAT)$(value ARGS)),onnx,base))
	@$(INTERPRETER) -m $(PACKAGE) $@$(call given,RUN)$(SETTINGS)$(call on_line,FORMAT,--format=) $(WORDS)

predict: $(call needs,base)
	@$(INTERPRETER) -m $(PACKAGE) $@$(if $(call typed,RUN),$(call given,RUN), "latest")$(call given,INPUT)$(call on_line,OUTPUT,--output=) $(WORDS)

sweep: $(call needs,search)
	@$(INTERPRETER) -m $(PACKAGE) $@$(call given,FILE) $(WORDS)

# make submit CONFIG=name, RUN=name or FILE=sweep.yaml. COMMAND=repeat sends that one.
SENT = $(or $(if $(filter command,$(origin COMMAND)),$(COMMAND)),$(if $(call typed,FILE),sweep,$(if $(call typed,RUN),resume,train)))
submit: $(call needs,$(if $(call typed,FILE),search,base))
	@$(INTERPRETER) -m $(PACKAGE) $@ $(SENT)$(call given,FILE)$(call given,RUN)$(SETTINGS) $(WORDS)$(call on_line,SCRIPT,--script=)

cancel compare prune: $(call needs,base)
	@$(INTERPRETER) -m $(PACKAGE) $@$(call given,RUN)$(call on_line,OUTPUT,--output=) $(WORDS)

# It must not install the old pins over the versions that are to be pinned.
lock: $(if $(wildcard $(VENV_PYTHON)),,$(call needs,base))
	@$(INTERPRETER) -m $(PACKAGE) $@

new: $(call needs,base)
	@$(INTERPRETER) -m $(PACKAGE) $@$(call on_line,NAME)$(call on_line,KIND,--kind=) $(WORDS)

update: $(call needs,base)
	@$(INTERPRETER) -m $(PACKAGE) $@$(call on_line,SOURCE) $(WORDS)

doctor runs: $(call needs,base)
	@$(INTERPRETER) -m $(PACKAGE) $@ $(WORDS)

test: $(call needs,dev)
	$(INTERPRETER) -m pytest $(ARGS)

lint: $(call needs,dev)
	$(INTERPRETER) -m ruff check .
	$(INTERPRETER) -m ruff format --check .
	$(INTERPRETER) -m mypy
	$(INTERPRETER) -c "import importlinter.cli as c; c.lint_imports_command()" --no-cache --no-logo  # only: template

.PHONY: bench bench-learning faults projects rehearsals remote-kills reports same-run situations test-cluster test-cuda test-thorough test-versions test-windows  # only: template
bench: $(call needs,bench)  # only: template
	@$(INTERPRETER) benchmarks/compare.py $(ARGS)  # only: template
bench-learning: $(call needs,bench)  # only: template
	@$(INTERPRETER) benchmarks/learning.py $(ARGS)  # only: template
faults: $(call needs,dev)  # only: template
	@$(INTERPRETER) tests/runtime/faults.py $(ARGS)  # only: template
projects: $(call needs,dev)  # only: template
	@$(INTERPRETER) tests/projects/publish.py $(ARGS)  # only: template
rehearsals: $(call needs,dev)  # only: template
	@$(INTERPRETER) tests/check/publish.py $(ARGS)  # only: template
reports: $(call needs,dev)  # only: template
	@$(INTERPRETER) tests/same/publish.py $(ARGS)  # only: template
same-run: $(call needs,base)  # only: template
	@$(INTERPRETER) benchmarks/same_run.py $(ARGS)  # only: template
situations: $(call needs,dev)  # only: template
	@$(INTERPRETER) tests/plain/publish.py $(ARGS)  # only: template
remote-kills: $(call needs,dev) $(call needs,s3)  # only: template
	@tests/cluster/install "$$($(INTERPRETER) -c 'import sys; print(sys.prefix)')"  # only: template
	@$(INTERPRETER) tests/cluster/remote_kills.py $(ARGS)  # only: template
test-cluster: $(call needs,dev) $(call needs,s3)  # only: template
	@tests/cluster/install "$$($(INTERPRETER) -c 'import sys; print(sys.prefix)')"  # only: template
	$(INTERPRETER) -m pytest --numprocesses=0 tests/cluster $(ARGS)  # only: template
test-cuda: $(call needs,dev)  # only: template
	$(INTERPRETER) -m pytest tests/cuda $(ARGS)  # only: template
test-thorough: $(call needs,dev) $(call needs,streams)  # only: template
	$(INTERPRETER) -m pytest -m thorough $(ARGS)  # only: template
test-versions: $(call needs,versions)  # only: template
	@$(INTERPRETER) tests/versions/run.py $(ARGS)  # only: template
test-windows:  # only: template
	@tests/windows/run $(ARGS)  # only: template

# With pins, `make install` always runs, since the environment may have moved away from them.
PINS := $(wildcard requirements.lock)
.PHONY: always
.venv/installed-%: pyproject.toml $(PINS) $(if $(PINS),$(if $(filter install,$(MAKECMDGOALS)),always))
	@$(SYSTEM_PYTHON) scripts/install.py $*

"""Plan a run, with what only the user's classes and torch can say about it."""

import inspect
import sys
from dataclasses import replace

from ..config.config import TARGET, Config
from ..planning.facts import Facts
from ..planning.plan import Plan
from ..planning.request import Request
from ..planning.rules import make_plan
from ..project import RUNTIME
from .machine import gather_facts
from .targets import check_targets, import_class


def request_of(config: Config) -> Request:
    data_class = import_class(config, "data", config.data[TARGET]) if config.data else None
    request = Request.of(config, in_memory=getattr(data_class, "in_memory", False) is True)
    # Only the user's code imports that module, and the user's classes are imported by now.
    if f"{RUNTIME}.loaders.loader" in sys.modules:
        return request
    default = data_class and inspect.signature(data_class).parameters.get("num_workers")
    if default and isinstance(default.default, int) and "num_workers" not in config.data:
        request = replace(request, num_workers=default.default)
    return replace(request, uses_loader=False)


def check_and_plan(config: Config, facts: Facts | None = None) -> Plan:
    """Check the config's classes, and plan for this machine or for the one in `facts`."""
    check_targets(config)  # first, because importing the user's code may change the facts
    facts = facts or gather_facts()
    if config.run.cpus != "auto":
        facts = replace(facts, cpus=min(config.run.cpus, facts.cpus))
    return make_plan(facts, request_of(config))

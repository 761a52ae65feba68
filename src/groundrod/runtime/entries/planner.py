"""Plan a run, with what only the user's classes and torch can say about it."""

import inspect
from dataclasses import replace

from .. import imported_names
from ..common.config.config import Config
from ..common.planning.facts import Facts
from ..common.planning.plan import Plan
from ..common.planning.request import Request
from ..common.planning.rules import make_plan
from ..common.protocol.messages import Opened
from .machine import gather_facts
from .objects.imports import import_target
from .objects.nodes import Node
from .strategies import with_strategy_node
from .targets import check_targets


def request_of(config: Config) -> Request:
    maker = import_target(config, Node("data", config.data).target) if config.data else None
    data_class = getattr(maker, "__self__", maker)  # that of a class method
    request = Request.of(config, in_memory=getattr(data_class, "in_memory", False) is True)
    request = with_strategy_node(config, request)
    if "loader" in imported_names:  # the user's classes are imported by now
        return request
    default = maker and inspect.signature(maker).parameters.get("num_workers")
    unset = "num_workers" not in config.data and not request.sets_all_workers
    if default and isinstance(default.default, int) and unset:
        request = replace(request, num_workers=default.default)
    return replace(request, uses_loader=False)


def needs_mesh(config: Config, opened: Opened | None) -> bool:
    """Tell whether the module may be written for FSDP2, whatever the plan's strategy is."""
    return bool(opened and opened.had_mesh) or request_of(config).strategy == "fsdp2"


def check_and_plan(config: Config, facts: Facts | None = None) -> Plan:
    """Check the config's classes, and plan for this machine or for the one in `facts`."""
    check_targets(config)  # first, because importing the user's code may change the facts
    return plan_for(config, facts)


def plan_for(config: Config, facts: Facts | None = None) -> Plan:
    facts = facts or gather_facts()
    if config.run.cpus != "auto":
        facts = replace(facts, cpus=min(config.run.cpus, facts.cpus))
    return make_plan(facts, request_of(config))

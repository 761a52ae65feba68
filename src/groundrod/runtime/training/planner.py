"""Plan a run, with what only the user's classes and torch can say about it."""

from dataclasses import replace

from ..config.config import TARGET, Config
from ..planning.facts import Facts
from ..planning.plan import Plan
from ..planning.request import Request
from ..planning.rules import make_plan
from .machine import gather_facts
from .targets import check_targets, import_class


def request_of(config: Config) -> Request:
    data_class = import_class(config, "data", config.data[TARGET]) if config.data else None
    return Request.of(config, in_memory=getattr(data_class, "in_memory", False) is True)


def check_and_plan(config: Config, facts: Facts | None = None) -> Plan:
    """Check the config's classes, and plan for this machine or for the one in `facts`."""
    check_targets(config)  # first, because importing the user's code may change the facts
    facts = facts or gather_facts()
    if config.run.cpus != "auto":
        facts = replace(facts, cpus=min(config.run.cpus, facts.cpus))
    return make_plan(facts, request_of(config))

"""Nested values, by their dotted keys."""

import re
from collections.abc import Iterator, Mapping
from typing import Any


def leaves(values: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if not isinstance(values, dict | list):
        yield key, values
        return
    for name, item in values.items() if isinstance(values, dict) else enumerate(values):
        yield from leaves(item, f"{key}.{name}" if key else str(name))


def with_values(values: Any, replacements: Mapping[str, str], key: str = "") -> Any:
    """Return a copy of nested values, with those at some dotted keys replaced."""
    if isinstance(values, dict):
        prefix = f"{key}." if key else ""
        return {
            name: with_values(it, replacements, f"{prefix}{name}") for name, it in values.items()
        }
    if isinstance(values, list):
        return [with_values(it, replacements, f"{key}.{i}") for i, it in enumerate(values)]
    return replacements.get(key, values)


def literal(text: str) -> str:
    """Escape each `${`, so that OmegaConf takes it as text."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def with_literals(values: Any) -> Any:
    """Return a copy of nested values, in whose texts OmegaConf finds nothing to interpolate."""
    texts = {key: literal(it) for key, it in leaves(values) if isinstance(it, str)}
    return with_values(values, texts)

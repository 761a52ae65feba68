"""The values that one parameter of a W&B sweep file can take."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

from ..errors import suggest

Spec = dict[str, Any]


@dataclass(frozen=True)
class Quantile:
    """Stands in for a random stream, and always draws at one place between 0 and 1.

    So a search needs to know only that interval, whatever the distribution.
    """

    share: float

    def uniform(self, low: float, high: float) -> float:
        return low + (high - low) * self.share

    def randint(self, low: int, high: int) -> int:
        return min(high, low + int((high - low + 1) * self.share))

    def gauss(self, mu: float, sigma: float) -> float:
        return mu + sigma * NormalDist().inv_cdf(min(max(self.share, 1e-6), 1 - 1e-6))


def kind_of(spec: Spec) -> str:
    if "min" in spec and "max" in spec and spec["min"] > spec["max"]:
        raise ValueError("min is above max")
    if "value" in spec or "values" in spec:
        return "categorical"
    whole = type(spec.get("min")) is type(spec.get("max")) is int
    return str(spec.get("distribution", "int_uniform" if whole else "uniform"))


def is_a_choice(spec: Spec) -> bool:
    return kind_of(spec) in ("categorical", "constant")


def choices(spec: Spec) -> list[Any]:
    listed = [spec["value"]] if "value" in spec else spec["values"]
    if not listed or not isinstance(listed, list):
        raise ValueError("values must be a list of at least one")
    return listed


def grid(spec: Spec, most: int) -> list[Any]:
    if is_a_choice(spec):
        return choices(spec)
    if kind_of(spec) not in ("int_uniform", "q_uniform"):
        raise ValueError("a grid takes value, values, int_uniform or q_uniform")
    step = spec.get("q", 1)
    steps = min(most, math.floor((spec["max"] - spec["min"]) / step + 1e-9))
    return [round(spec["min"] + index * step, 12) for index in range(steps + 1)]


def draw(spec: Spec, stream: random.Random) -> Any:
    if is_a_choice(spec):
        return stream.choices(choices(spec), spec.get("probabilities"))[0]
    return draw_number(spec, stream)


def draw_number(spec: Spec, stream: random.Random | Quantile) -> float:
    kind = kind_of(spec)

    def between() -> float:
        return stream.uniform(spec["min"], spec["max"])

    def between_logs() -> float:
        if spec["min"] <= 0:
            raise ValueError("min must be above 0")
        return math.exp(stream.uniform(math.log(spec["min"]), math.log(spec["max"])))

    def normal() -> float:
        return stream.gauss(spec.get("mu", 0), spec.get("sigma", 1))

    draws: dict[str, Callable[[], float]] = {
        "int_uniform": lambda: stream.randint(spec["min"], spec["max"]),
        "uniform": between,
        "log_uniform": lambda: math.exp(between()),
        "log_uniform_values": between_logs,
        "inv_log_uniform": lambda: math.exp(-between()),
        "inv_log_uniform_values": between_logs,
        "normal": normal,
        "log_normal": lambda: math.exp(normal()),
    }
    if kind.removeprefix("q_") not in draws:
        raise ValueError(f"there is no distribution {kind}. {suggest(kind, draws).rstrip('.')}")
    value, step = draws[kind.removeprefix("q_")](), spec.get("q", 1)
    return round(round(value / step) * step, 12) if kind.startswith("q_") else value

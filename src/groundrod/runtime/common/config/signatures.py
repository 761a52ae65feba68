"""Check a section's keys and values against a constructor's signature."""

import inspect
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import EnumType
from types import SimpleNamespace
from typing import Any, Literal, get_args, get_origin, get_type_hints

from omegaconf import DictConfig, OmegaConf
from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError

from ..errors import Refusal, UnknownKey, suggest
from .origins import Origins
from .tree import leaves, literal, with_values

# These inherited constructors say **kwargs, but accept none.
_TAKE_NOTHING = ("LightningModule.__init__", "Module.__init__", "object.__init__")


@dataclass
class Signature:
    owner: str
    types: dict[str, Any]
    required: list[str]
    takes_any: bool  # whether it has **kwargs
    takes_more: bool = False  # whether it has *args
    positional: list[str] = field(default_factory=list)
    result: type | None = None  # the class that a function says it returns

    @classmethod
    def of(cls, target: Any) -> "Signature":
        function, is_class = target, isinstance(target, type)
        if is_class:
            by_new = target.__init__ is object.__init__ and target.__new__ is not object.__new__
            function = target.__new__ if by_new else target.__init__
        signature = cls(getattr(target, "__name__", str(target)), {}, [], takes_any=False)
        if getattr(function, "__qualname__", "") in _TAKE_NOTHING:
            return signature
        try:
            found = inspect.signature(function)
        except (ValueError, NameError):  # it is written in C, or its annotations can't be read
            return replace(signature, takes_any=True, takes_more=True)
        parameters = list(found.parameters.values())
        # Lightning's load_from_checkpoint shows a `cls` that it has bound already.
        if is_class or [*found.parameters][:1] == ["cls"]:
            parameters = [
                it for n, it in enumerate(parameters) if n or it.kind is it.VAR_POSITIONAL
            ]
        for parameter in parameters:
            signature.add(parameter, function)
        result = None if is_class else _evaluated(found.return_annotation, function)
        if isinstance(result, type) and result not in (Any, found.empty):
            signature.result = result
        return signature

    def add(self, parameter: inspect.Parameter, function: Any) -> None:
        if parameter.kind is parameter.VAR_KEYWORD:
            self.takes_any = True
        elif parameter.kind is parameter.VAR_POSITIONAL:
            self.takes_more = True
        else:
            self.types[parameter.name] = _type_of(parameter, function)
            if parameter.kind is not parameter.KEYWORD_ONLY:
                self.positional.append(parameter.name)
            if parameter.default is parameter.empty:
                self.required.append(parameter.name)

    def takes(self, name: Any) -> bool:
        return name in self.types or (self.takes_any and isinstance(name, str))

    def check_names(self, origins: Origins, key: str, given: Collection[str]) -> None:
        for name in given:
            self.check_name(origins, key, name)

    def check_name(self, origins: Origins, key: str, name: Any) -> None:
        if not self.takes(name):
            special = ("_args_", "_partial_", "_recursive_") if str(name).startswith("_") else ()
            hint = suggest(name, (*self.types, *special), prefix=f"{key}.")
            raise UnknownKey(f"unknown key {origins.label(f'{key}.{name}')}. {hint}")

    def check_required(self, origins: Origins, key: str, given: Collection[str]) -> None:
        if missing := [f"{key}.{name}" for name in self.required if name not in given]:
            raise Refusal(f"{origins.label(key)}: {self.owner} needs {', '.join(missing)}.")


def _type_of(parameter: inspect.Parameter, function: Any) -> Any:
    default = parameter.default
    if parameter.annotation is parameter.empty:
        guesses = {bool: bool, str: str | None, int: int | float | None, float: int | float | None}
        return guesses.get(type(default), Any)
    annotation = _evaluated(parameter.annotation, function)
    try:
        return annotation | None if default is None else annotation
    except TypeError:
        return Any


def _evaluated(annotation: Any, function: Any) -> Any:
    """One at a time, so that a name imported only for type checkers spoils only its own."""
    holder = SimpleNamespace(__annotations__={"it": annotation})
    names = getattr(inspect.unwrap(function), "__globals__", {})
    try:
        return get_type_hints(holder, names, include_extras=True)["it"]
    except (NameError, TypeError, AttributeError, SyntaxError):
        return Any


def section(origins: Origins, key: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict | None):
        raise Refusal(f"{origins.label(key)} must be a section of keys, not {value!r}.")
    return value or {}


def convert(annotation: Any, value: Any) -> Any:
    """Return `value` as the annotated type, such as a Path, or raise ValidationError."""
    wrapper: Any = list
    try:
        adapter = TypeAdapter(wrapper[annotation], config=ConfigDict(arbitrary_types_allowed=True))
        with suppress(ValidationError):
            return _eager(adapter.validate_python([value], strict=True)[0])
        return _eager(adapter.validate_python([value])[0])
    except PydanticUserError:  # a type that pydantic can't describe: the constructor decides
        return value
    except ValidationError:
        for choice in (annotation, *get_args(annotation)):
            if (converted := _as_others_give_it(choice, value)) is not None:
                return converted
        raise


def _as_others_give_it(kind: Any, value: Any) -> Any:
    """LightningCLI and torchvision take an enum's member by name, and Hydra gives a DictConfig."""
    if isinstance(kind, EnumType) and isinstance(value, str):
        return kind.__members__.get(value.removeprefix(f"{kind.__name__}."))
    if kind is DictConfig and isinstance(value, dict):
        texts = {key: literal(it) for key, it in leaves(value) if isinstance(it, str)}
        return OmegaConf.create(with_values(value, texts), flags={"allow_objects": True})
    return None


def _eager(value: Any) -> Any:
    return list(value) if isinstance(value, Iterator) else value


def check_value(origins: Origins, key: str, annotation: Any, value: Any) -> Any:
    """Return the reading of `value` that fits `annotation`, still as plain YAML data."""
    typed = origins.as_typed(key, value)
    readings = [value] if value is None and typed not in ("", "None") else [value, typed]
    if isinstance(value, list | dict):
        readings.insert(1, origins.items_as_typed(key, value))
    if isinstance(typed, str):
        readings.append(None if typed == "None" else typed.strip().lower())
    errors = []
    for reading in readings:
        try:
            converted = convert(annotation, reading)
        except ValidationError as error:
            errors.append(error)
            continue
        if isinstance(reading, bool) and not isinstance(converted, bool):
            continue  # `true` is not the number 1
        return converted if type(converted) in (bool, int, float, str) else reading

    reasons = dict.fromkeys(
        re.sub(r"^Input should be |^Value error, |, unable to .*|, got a .*", "", problem["msg"])
        for problem in errors[0].errors()
    )
    choices = list(_choices(annotation))
    hint = suggest(typed, choices) if choices else ""
    raise Refusal(
        f"{origins.label(key)} can't be {typed!r}: it must be {' or '.join(reasons)}."
        + (f" {hint}" if hint.endswith("?") else "")
    )


def _choices(annotation: Any) -> Iterator[str]:
    for argument in get_args(annotation):
        if get_origin(annotation) is Literal:
            yield str(argument)
        else:
            yield from _choices(argument)

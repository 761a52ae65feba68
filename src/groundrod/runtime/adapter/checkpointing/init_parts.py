"""`run.init_parts`: which of a module's tensors get which of a file's."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from ...common.errors import Refusal, first_few, suggest

_KEY, _MOST_NAMED = "run.init_parts", 8


class Parts:
    """The longest name of a part that covers a tensor counts. "" is the whole."""

    def __init__(self, given: Mapping[str, Any], saved: Mapping[str, Any], file: str) -> None:
        self._sources, self._saved, self._file = dict(_flat("", given)), saved, file
        if not any(it is not None for it in self._sources.values()):
            raise Refusal(f"{_KEY} names no part to load.", f"{_KEY}={{encoder: backbone}}")
        for source in self._sources.values():
            if source is not None:
                _require(source, saved, file)

    def match(self, own: Mapping[str, Any], tied: Iterable[Collection[str]]) -> dict[str, str]:
        """Return the saved name for each of the module's. Some of those are `tied` to others."""
        for part in self._sources:
            _require(part, own, "the module")
        wanted = {name: it for name in own if (it := self._source_of(name)) is not None}
        found = {name: it for name, it in wanted.items() if it in self._saved}
        covered = {name for names in tied if found.keys() & names for name in names}
        for name, source in wanted.items():
            ours, theirs = _shape(own[name]), _shape(self._saved.get(source))
            if name not in found and name not in covered:
                problem = f"{self._file} has no {source} for the module's {name}."
            elif ours and theirs and ours != theirs and own[name].numel():
                problem = f"the module's {name} has the shape {ours}, but {source} has {theirs}."
            else:
                continue
            layer = name.rpartition(".")[0] or name
            raise Refusal(problem, f"the same layers in both, or adding `{layer}: null` to {_KEY}")
        return found

    def _part_of(self, name: str) -> str | None:
        return next((it for it in reversed(_prefixes(name)) if it in self._sources), None)

    def _source_of(self, name: str) -> str | None:
        if (part := self._part_of(name)) is None or (source := self._sources[part]) is None:
            return None
        return f"{source}.{name.removeprefix(part).lstrip('.')}".strip(".")

    def describe(self, own: Collection[str], found: dict[str, str], filled: Collection[str]) -> str:
        lines = [f"weights from {self._file}:"]
        for part, count in Counter(map(self._part_of, found)).items():
            source = self._sources[part or ""] or "the whole file"
            lines.append(f"  loaded {part or 'the module'} from {source} ({_tensors(count)})")
        lines.append(f"  left as built: {_rest(own, filled)}")
        lines.append(f"  not used: {_rest(self._saved, found.values())}")
        return "\n".join(lines)


def _flat(outer: str, given: Mapping[str, Any]) -> Iterator[tuple[str, str | None]]:
    """The command line makes a mapping of each dot."""
    for key, source in given.items():
        name = f"{outer}.{key}".strip(".")
        if isinstance(source, Mapping):
            yield from _flat(name, source)
        elif source is None or type(source) in (str, int):
            yield name, None if source is None else str(source).strip(".")
        else:
            raise Refusal(f"{_KEY}.{name} must be the name of a part, or null, but is {source!r}.")


def _prefixes(name: str) -> list[str]:
    words = name.split(".")
    return [".".join(words[:count]) for count in range(len(words) + 1)]


def _require(part: str, names: Collection[str], owner: str) -> None:
    if part not in (known := {it for name in names for it in _prefixes(name)}):
        outer = next((it for it in reversed(_prefixes(part)) if it in known), "")
        near = {it for it in known if it and it.rpartition(".")[0] == outer}
        hint = suggest(part, near | {it for it in known if it.endswith(f".{part}")})
        raise Refusal(
            f"{_KEY} names {part or 'the whole'}, but {owner} has no weights there. {hint}"
        )


def _shape(value: Any) -> list[int] | None:
    return [*value.size()] if isinstance(value, Tensor) and not is_lazy(value) else None


def _tensors(count: int) -> str:
    return f"{count} tensor{'s' * (count > 1)}"


def _rest(names: Collection[str], used: Collection[str]) -> str:
    """Name the largest parts of which nothing is used."""
    touched = {it for name in used for it in _prefixes(name)}
    firsts = (next((it for it in _prefixes(name) if it not in touched), None) for name in names)
    counts = Counter(filter(None, firsts))
    listed = [f"{name} ({_tensors(count)})" for name, count in counts.items()]
    return first_few(listed, _MOST_NAMED) or "nothing"

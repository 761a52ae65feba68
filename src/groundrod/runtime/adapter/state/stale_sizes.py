"""Stop code that sees one process from scaling a collective's value by the real world size.

That size may lie where it can't be set for the while: in a dict or a closure, or within a product.
"""

import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, permutations, takewhile
from numbers import Number
from types import CodeType, FrameType, FunctionType, ModuleType

from ...common.config.origins import Origins
from ...common.errors import Refusal
from ...common.project import short_path
from ...common.user_code import is_users_file, is_users_module, own_stack
from ...parallel.changes import ARRAYS
from .flows import Flows, Move, Place
from .held import Held, code_of
from .moves import ANY, ASKED, COUNTS, DEVICES, SEES_ONE, SIZE, SOME, moves_in, places_of, scope_of

# These run although no code of the user's names them.
_UNNAMED = (*SEES_ONE, "on_train_epoch_end", "forward", "__call__", "<lambda>", "compute")


@dataclass
class StaleSizes:
    _held: Held
    _files: frozenset[str]
    _origins: Origins
    _true: set[int]  # numbers that hold for one process too, whatever they stem from
    _safe: set[str]  # lines that have been checked

    def check(self) -> None:
        """Call this within a collective. It looks at each line once."""
        for frame, number in own_stack(sys._getframe()):
            if self._is_theirs(frame):
                if (line := f"{frame.f_code.co_filename}:{number}") not in self._safe:
                    self._check(line, [it for it, _ in own_stack(frame)])
                    self._safe.add(line)
                return

    def _is_theirs(self, frame: FrameType) -> bool:
        return frame.f_code.co_filename in self._files or is_users_file(frame.f_code.co_filename)

    def _check(self, line: str, stack: list[FrameType]) -> None:
        known = {*self._files, *(it.f_code.co_filename for it in stack if self._is_theirs(it))}
        modules = _with_their_imports(known)
        files = known | {str(it.__file__) for it in modules}
        scopes = {scope: moves for it in files for scope, moves in moves_in(it).items()}
        callers = [it.f_code for it in takewhile(self._is_theirs, stack)]
        running = self._running_with(callers, modules)
        inherited = [*self._inherited()]
        near = Flows(chain(inherited, *(scopes.get(it, ()) for it in running)))
        handled = near.derived(Place(line, "given"), *near.originals(Place(line, "taken")))
        data = {it for it in handled if it.name != "factor"}
        stale = self._stale([*chain(inherited, *scopes.values())], data)
        for place in handled:
            if place.name == "product" and (kept := stale.get(Place(place.scope, "factor"))):
                raise Refusal(
                    f"{_short(place.scope.rpartition(':')[0])} scales by {kept.name}, which stems "
                    "from the number of ranks. But this code sees one process with all the rows, "
                    f"so the collective at {_short(line)} adds nothing from other ranks.",
                    f"working out {kept.name} from trainer.world_size within that hook",
                )

    def _stale(self, moves: list[Move], data: set[Place]) -> dict[Place, Place]:
        """Return what still depends on the real size, each with the place that has kept it."""
        flows, settings = Flows(moves), _referring_to_a_count(self._origins)
        asked = [it for it in flows.originals(ASKED) if it != ASKED]
        asked += (it for it, _, _ in moves if it.name in settings)
        flows.add((DEVICES, it, False) for it in asked)
        values = self._values().items()
        others = data | {place for place, found in values if not any(map(_is_numeric, found))}
        shown = {place for place, found in values if all(map(self._is_true, found))}
        lasting = (it for it in flows.derived(SIZE, DEVICES, but=others) if it.lasts)
        return flows.derived(*(it for it in lasting if it not in shown), but=others | shown)

    def _is_true(self, value: object) -> bool:
        return type(value) in (int, float) and value in self._true

    def _running_with(self, stack: list[CodeType], modules: set[ModuleType]) -> Iterator[str]:
        """Yield the functions that can run while the code sees one process."""
        others = {*self._held.users_code(), *chain(*map(code_of, modules))}
        running = [*stack, *(it for it in others if it.co_name.startswith(_UNNAMED))]
        for each in running:
            yield scope_of(each)
            called = {it for it in others if it.co_name in each.co_names}
            running += [*called, *(it for it in each.co_consts if isinstance(it, CodeType))]
            others -= called

    def _inherited(self) -> Iterator[Move]:
        for slot in self._held.attributes():
            classes = (it for it in places_of(slot) if it.scope != ANY)
            yield from ((first, second, False) for first, second in permutations(classes, 2))

    def _values(self) -> dict[Place, list[object]]:
        values = defaultdict(list)
        for slot in self._held.attributes():
            for place in (*places_of(slot), Place(SOME, slot.name, True)):
                values[place].append(slot.get())
        for table in self._held.objects.values():
            for key, value in table.items() if issubclass(type(table), dict) else ():
                values[Place(SOME, key, True)].append(value)
        for frame, _ in own_stack(sys._getframe()):
            for name in frame.f_code.co_freevars:
                values[Place(scope_of(frame.f_code), name, True)].append(frame.f_locals.get(name))
        return values


def _referring_to_a_count(origins: Origins) -> set[str]:
    counts = [f"${{trainer.{it}}}" for it in COUNTS]
    keys = (key for key, it in origins.items() if any(n in (it.text or "") for n in counts))
    return {it.rpartition(".")[2] for it in keys}


def _is_numeric(value: object) -> bool:
    return issubclass(type(value), (Number, *ARRAYS, list, tuple, dict))


def _with_their_imports(files: set[str]) -> set[ModuleType]:
    """Return the user's Python modules among these files, and those from which they import."""
    loaded = {name: it for name, it in [*sys.modules.items()] if type(it) is ModuleType}
    own = [it for name, it in loaded.items() if vars(it).get("__file__") in files]
    own = [it for it in (*own, loaded.get("__main__")) if it and is_users_module(it.__name__)]
    members = [it for module in own for it in vars(module).values()]
    names = {it.__name__ for it in members if type(it) is ModuleType}
    names |= {it.__module__ for it in members if issubclass(type(it), FunctionType | type)}
    return {*own, *(loaded[it] for it in names & loaded.keys() if is_users_module(it))}


def _short(line: str) -> str:
    file, _, number = line.rpartition(":")
    return f"{short_path(file)}:{number}"

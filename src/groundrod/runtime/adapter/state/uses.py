"""Collect what the user's code does with each attribute that its batches change."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from types import FrameType, ModuleType
from typing import Any

from ...parallel.changes import MISSING, How
from ..compat.attribute_uses import has_compiled, hearing_uses
from .held import Held, code_of
from .parts import Slot
from .sites import Site, sites_at, sites_in

_BY_PRIORITY: tuple[How, ...] = ("joins", "adds", "max", "min", "stores")


@dataclass
class Uses:
    sites: set[Site] = field(default_factory=set)
    # At these a batch sees what earlier ones have left.
    stale: set[Site] = field(default_factory=set)
    is_scratch: bool = False  # each batch sets it before it uses it

    def update(self, other: "Uses") -> None:
        self.sites |= other.sites
        self.stale |= other.stale
        self.is_scratch |= other.is_scratch

    def how(self, key: Any) -> How:
        sites = [it for it in self.sites if it.in_a_batch]
        used = {it.use for it in sites if it.key is not MISSING and it.key == key}
        used = used & {*_BY_PRIORITY} or {it.use for it in sites if it.key is MISSING}
        return next((it for it in _BY_PRIORITY if it in used), "puts")

    def place(self) -> str | None:
        """Return a line that changes it, or else one that uses it."""
        files = {it.place.rpartition(":")[0] for it in self.stale}
        near = [it for it in self.sites if it.writes and it.in_a_batch]
        near.sort(key=lambda it: (it.place.rpartition(":")[0] not in files, it.place))
        return next(
            (it.place for it in (*near, *sorted(self.stale, key=lambda it: it.place))), None
        )

    @property
    def is_read(self) -> bool:
        return any(it.use in ("reads", "logs") for it in self.stale)

    @property
    def may_be_read(self) -> bool:
        return not self.stale and any(it.use == "reads" and it.in_a_batch for it in self.sites)

    @property
    def is_derived(self) -> bool:
        return any(it.formula and it.in_a_batch for it in self.sites)

    @property
    def is_for_each_ranks_file(self) -> bool:
        reads = [it for it in self.sites if it.use in ("reads", "logs")]
        return bool(reads) and all(it.names_its_rank for it in reads)


class AllUses:
    """By an attribute's class and name. They are found in the code, and heard as it runs."""

    def __init__(self) -> None:
        self.held: Held
        self._heard: set[tuple[str, str]] = set()
        self._known: dict[tuple[Any, str], Uses] = {}

    def of(self, owner: object, name: str) -> Uses:
        scope = owner if isinstance(owner, type | ModuleType) else type(owner)
        if (uses := self._known.get((scope, name))) is None:
            own = code_of(scope)
            found = sites_in(own, (it for it in self.held.users_code() if it not in own), name)
            uses = self._known[scope, name] = Uses({*found}, {it for it in found if found[it]})
        return uses

    def how(self, owner: object, name: str, key: Any) -> How:
        return self.of(owner, name).how(key)

    @contextmanager
    def hearing(self, slots: list[Slot], hook: str) -> Iterator[None]:
        if has_compiled():  # it is worth one slow call only where the code leaves a doubt
            uses = ((it, self.of(it.owner, it.name)) for it in slots)
            slots = [
                it for it, each in uses if each.may_be_read and (it.path, hook) not in self._heard
            ]
            self._heard.update((it.path, hook) for it in slots)
        at_first = {(id(it.owner), it.name): (it, it.get()) for it in slots}
        is_set: dict[tuple[int, str], bool] = defaultdict(bool)
        was_used = set()

        def listen(owner: object, name: str, frame: FrameType | None) -> None:
            if (found := at_first.get(key := (id(owner), name))) is None:
                return
            uses = self.of(owner, name)
            site, early = sites_at(frame.f_code, frame.f_lasti, name) if frame else (None, [])
            if site is None or site.use == "puts" or found[0].get() is not found[1]:
                uses.is_scratch |= key not in was_used
                is_set[key] |= key not in was_used
            elif site.use == "stores" and key not in was_used:
                is_set[key] = isinstance(found[1], dict | list)
            was_used.add(key)
            if site:
                uses.sites.add(site)
                if site.reads and (not is_set[key] or uses.is_derived):
                    uses.stale.add(site)
                uses.stale.update(() if is_set[key] or site.reads else early)

        instances = (it for it in slots if not isinstance(it.owner, type | ModuleType))
        attributes = [(it.owner, it.name) for it in instances]
        with hearing_uses(attributes, listen) if attributes else nullcontext():
            yield

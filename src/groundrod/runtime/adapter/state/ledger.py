"""Exchange what the ranks' batches have done to the user's attributes, and act on it."""

import pickle
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import NamedTuple

import torch

from ...common.config.settings import Way
from ...parallel import peers
from ...parallel.batch_order import Number
from ...parallel.changes import (
    ARRAYS,
    Before,
    Change,
    applied,
    change_of,
    equal,
    is_plain,
    with_values,
)
from ...parallel.checksum import checksum
from ..safeguards.drift import fingerprint
from .chosen_ways import combined
from .findings import Findings
from .parts import MOST_BYTES, Slot
from .uses import AllUses, Uses
from .verdicts import Action, Seen, action_for

_FEW_BYTES = 2**16


class Call(NamedTuple):
    owner: str
    hook: str
    # Whether what it adds is surely one batch's share. Otherwise alike changes stand as they are.
    shares: bool


@dataclass
class Entry:
    """What all ranks know of an attribute that batches change."""

    action: Action = "leave"
    calls: set[tuple[str, str]] = field(default_factory=set)  # after which it is exchanged
    rounds: int = 0  # in which it was seen to change
    apart: Seen | None = None  # as it was last set, if a later batch must not read that
    was_missed: bool = False  # by a batch that has run beside the one that made a change
    pace: Change | None = None  # by which each batch moves a counter that it also reads


@dataclass
class Report:
    """One rank's. It has no `number` in a round in which it has no batch."""

    number: Number | None
    changes: dict[str, Change]
    calls: Mapping[str, Call]
    uses: dict[str, Uses] = field(default_factory=dict)
    numbers: dict[str, list[Number]] = field(default_factory=dict)  # of appended items' batches


class Ledger:
    def __init__(
        self, device: torch.device, findings: Findings, ways: Way | dict[str, Way] | None
    ) -> None:
        self._device, self._findings, self._ways = device, findings, ways
        self.entries: dict[str, Entry] = {}
        self.slots: dict[str, Slot] = {}
        self.uses = AllUses()
        self.has_new_objects = False  # into which the ranks must look
        self.own: set[str] = set()  # which each rank keeps from now on

    def uses_of(self, path: str) -> Uses:
        return self.uses.of(self.slots[path].owner, self.slots[path].name)

    def before(self, path: str) -> Before:
        return self.slots[path].before(
            path in self.entries and self.uses_of(path).how(...) == "adds"
        )

    def changes(self, befores: Mapping[str, Before]) -> dict[str, Change]:
        found = {}
        for path, before in befores.items():
            slot = self.slots[path]
            compare = partial(change_of, before, slot.get(), where=(slot.owner, slot.name, ...))
            # The code is searched only for what has changed.
            if (path in self.entries or compare(lambda *_: "puts")) and (
                it := compare(self.uses.how)
            ):
                found[path] = it
        return found

    def exchange(self, own: Report, befores: Mapping[str, Before]) -> None:
        """All ranks call this together."""
        sent = {path: self._as_sent(path, it, own) for path, it in own.changes.items()}
        ranks = peers.gather_tensors(replace(own, changes=sent), self._device)
        reports = [it for it in ranks if it.number is not None]
        reports.sort(key=lambda it: it.number or ())
        calls = {path: call for it in reports for path, call in it.calls.items()}
        seen = self._seen(reports, ranks)
        self.has_new_objects |= any(each.is_of_objects for it in seen.values() for each in it.made)
        read = {id(self.slots[k].owner) for k, it in seen.items() if it.reads}
        caches = {id(self.slots[k].owner) for k, it in seen.items() if it.is_cache} & read
        all_alike = all(it.are_alike for it in seen.values() if it.adds)
        for path, it in seen.items():
            entry, call = self.entries.setdefault(path, Entry()), calls.get(path)
            shares = call and (call.shares or (call[:2] in entry.calls and not it.is_saved))
            action = action_for(it, not shares and (all_alike or it.is_saved))
            if id(self.slots[path].owner) in caches and (it.is_cache or it.is_size):
                action = "leave"
            elif action == "alike" and len(reports) == 1 and entry.rounds:  # which shows nothing
                action = entry.action
            elif not call and not any(it.changes[1:]):  # a hook on rank 0, as DDP allows
                action = "first"
            self._enter(path, it, action, call)
        stopping = {self.slots[k]: it for k, it in seen.items() if self._stops(k)}
        self.own |= self._findings.stop_at(stopping)
        for path in (it for it in seen if it not in self.own):
            before = befores.get(path) or self.slots[path].before()
            self._apply(path, before, _in_order(path, reports) or seen[path].made, own)
        self._derive(it for it in seen if self.entries[it].action == "combine")
        for path in own.changes.keys() - seen.keys() if own.number is None else ():
            if own.calls[path].shares and path in befores:
                self.slots[path].set(befores[path].restored())

    def _as_sent(self, path: str, change: Change, own: Report) -> Change:
        entry, call = self.entries.get(path), own.calls.get(path)
        matters = self.slots[path].is_buffer or self.uses_of(path).stale or change.kind != "put"
        is_spare = (entry and entry.action == "last") or (call and not call.shares)
        is_needed = self._way(path) or (matters and not is_spare)
        return with_values(change, partial(_sendable, None if is_needed else _FEW_BYTES))

    def _seen(self, reports: list[Report], ranks: list[Report]) -> dict[str, Seen]:
        for path, uses in (pair for it in ranks for pair in it.uses.items()):
            if self._has_slot(path):
                self.uses_of(path).update(uses)
        changed = {path: None for it in reports for path in it.changes if self._has_slot(path)}
        found = {path: [it.changes.get(path) for it in reports] for path in changed}
        for path, entry in self.entries.items():
            if entry.apart and entry.apart.uses.is_read and path in self.slots:
                found.setdefault(path, [*entry.apart.changes])
        wanted = ((path, it) for path, it in found.items() if path not in self.own)
        return {k: Seen(it, self.uses_of(k), self.slots[k].is_saved) for k, it in wanted}

    def _has_slot(self, path: str) -> bool:
        """Another rank may have made the attribute."""
        if path not in self.slots and (slot := self.uses.held.slot_at(path)):
            self.slots[path] = slot
        return path in self.slots

    def _enter(self, path: str, seen: Seen, action: Action, call: Call | None) -> None:
        entry = self.entries[path]
        if entry.action == "stop" or self._way(path, named=True):
            action = "stop"
        elif seen.uses.is_for_each_ranks_file and not seen.is_saved:
            self.own.add(path)
            action = "leave"
        entry.action, entry.rounds = action, entry.rounds + 1
        is_set_apart = action in ("first", "last") and call and not seen.uses.is_read
        entry.apart = seen if is_set_apart and not (seen.are_alike or seen.adds) else None
        if action == "combine" and not all(equal(entry.pace, it) for it in seen.changes[:-1]):
            entry.was_missed = True
        if action == "combine" and seen.reads and seen.are_alike and seen.made[0].kind == "add":
            entry.pace = seen.made[0]
        if call is None:
            return
        # A rank that sits a round out must follow. For tensors, `OneModel` sees to that.
        follows = (
            action == "alike" and call.shares and seen.reads and not self.slots[path].is_buffer
        )
        if follows or action in ("combine", "first", "stop"):
            entry.calls.add(call[:2])
        elif seen.uses.is_scratch:
            entry.calls.clear()
        if entry.was_missed or action == "alike":
            self._findings.note(
                self.slots[path], seen, action, entry.rounds, call.hook, call.shares
            )

    def _stops(self, path: str) -> bool:
        if self.entries[path].action != "stop" or path in self.own:
            return False
        if way := self._way(path):
            self._findings.combines(self.slots[path], way)
            self.own |= {path} if way == "own" else set()
        return not way

    def _way(self, path: str, named: bool = False) -> Way | None:
        if isinstance(self._ways, dict):
            return self._ways.get(self.slots[path].name)
        return None if named else self._ways

    def _apply(self, path: str, before: Before, changes: list[Change], own: Report) -> None:
        slot, action = self.slots[path], self.entries[path].action
        is_known = all(leaf.kind != "unknown" for it in changes for leaf in it.leaves())
        has_it = action == "alike" and own.number is not None
        if action in ("last", "leave") or has_it or not is_known:
            return
        if action == "stop":
            changes = [combined(self._way(path), before, changes)]
        slot.set(
            reduce(applied, changes if action == "combine" else changes[:1], before.restored())
        )

    def _derive(self, combined: Iterable[str]) -> None:
        """Work out again what a batch has worked out from its share, such as a mean."""
        owners = {id(self.slots[it].owner) for it in combined}
        for slot in (self.slots[it] for it in self.entries if owners and it in self.slots):
            for site in self.uses_of(slot.path).sites if id(slot.owner) in owners else ():
                if site.formula and site.in_a_batch:
                    slot.set(eval(site.formula[1], {site.formula[0]: slot.owner}))

    def take_the_latest(self, numbers: Mapping[str, Number]) -> None:
        """Give all ranks the values that the latest batch has set. `numbers` are this rank's."""
        wanted = [k for k, it in self.entries.items() if it.action == "last" and not it.calls]
        wanted = [k for k in wanted if k in self.slots and not self.uses_of(k).is_derived]
        if not wanted:
            return
        ranks = peers.gather(
            {it: numbers[it] for it in wanted if it in numbers.keys() & self.slots}
        )
        latest = (it for it in wanted if numbers.get(it) == max(r.get(it, ()) for r in ranks))
        own = {it: _sendable(MOST_BYTES, Change("put", self.slots[it].get())) for it in latest}
        for values in peers.gather_tensors(own, self._device):
            for path, change in values.items():
                if change.kind == "put" and path not in own and path in self.slots:
                    self.slots[path].refill(change.by)


def _in_order(path: str, reports: Iterable[Report]) -> list[Change]:
    made = [(it.numbers.get(path), it.changes[path]) for it in reports if path in it.changes]
    if made and all(numbers for numbers, _ in made):
        items = (pair for numbers, it in made for pair in zip(numbers or (), it.by, strict=True))
        return [Change("append", [item for _, item in sorted(items, key=lambda it: it[0])])]
    return [change for _, change in made]


def _sendable(most_bytes: int | None, change: Change) -> Change:
    """Replace what is too large, or can't be sent, by a trace that can still be compared."""
    value = change.by
    if (
        change.kind == "put"
        and most_bytes
        and isinstance(value, ARRAYS)
        and value.nbytes > most_bytes
    ):
        return replace(change, kind="unknown", by=fingerprint(torch.as_tensor(value)))
    if change.kind == "unknown" or is_plain(value):
        return change
    with suppress(Exception):  # whatever the classes in it raise
        if change.kind != "put":
            pickle.dumps(value)
            return change
    return Change("unknown", None if most_bytes else checksum(value))

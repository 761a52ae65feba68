"""The attributes of the module, its callbacks and the data, as they were at one moment."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from io import IOBase
from types import MethodType
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger

from ...parallel.changes import MISSING
from ..compat.modules import users_hooks_in
from ..compat.trainer import callbacks_of
from ..state import parts
from ..state.held import LOADING, Held, is_environment
from ..state.parts import Slot
from ..state.value_forms import MOST_BYTES, Forms, Unsavable

_MADE_ANEW = (*LOADING, IOBase, Logger)  # by each launch, so nobody misses them
_SAVING = ("on_save_checkpoint", "state_dict", "get_extra_state")


class Baseline:
    def __init__(self, trainer: Trainer, late: Collection[object] = ()) -> None:
        """Those that are `late` were made by the sanity check, which a resume leaves out."""
        self.held = held = Held(trainer, copies=False)
        self._module, self._device = trainer.lightning_module, trainer.strategy.root_device
        self._late, roots = {*map(id, late)}, {*map(id, held.roots)}
        schedulers = [it.scheduler for it in trainer.lr_scheduler_configs]
        lightnings: dict[str, Any] = {"trainer": trainer}
        lightnings |= {f"optimizers[{n}]": it for n, it in enumerate(trainer.optimizers)}
        lightnings |= {f"callbacks[{it.state_key}]": it for it in callbacks_of(trainer)}
        self._not_ours = {*map(id, (*lightnings.values(), *schedulers))} - roots | self._late
        objects = {path: it for path, it in held.objects.items() if id(it) not in self._late}
        saved = [*self._module.modules(), *self._module.parameters(), *self._module.buffers()]
        saved += [*held.roots, *held.metrics.values(), *lightnings.values(), *schedulers]
        saved += [it for it in objects.values() if issubclass(type(it), (Trainer, *LOADING))]
        self.forms = Forms(lightnings | objects, {*map(id, saved)})
        self._traces: dict[str, Any] = {}
        self._traces = {it.path: self._trace(it) for it in self._slots()}
        self._hooks = users_hooks_in(self._module)

    def _slots(self) -> Iterator[Slot]:
        """Yield them with those that have been added or deleted since."""
        now = {it.path: it for it in self.held.attributes()}
        gone = map(self.held.slot_at, self._traces.keys() - now.keys())
        found = (it for it in (*now.values(), *gone) if it and not it.is_saved)
        return (it for it in found if id(it.owner) not in self._not_ours)

    def _trace(self, slot: Slot) -> Any:
        value = slot.get()
        is_its_method = type(value) is MethodType and value.__self__ is slot.owner
        if is_its_method and value.__func__ is getattr(type(slot.owner), slot.name, None):
            return MISSING  # as Lightning leaves `forward` under DDP
        return self.forms.trace(value, of_a_buffer=slot.is_buffer)

    def changed(self, always: Collection[str] = ()) -> list[Slot]:
        def differs(slot: Slot) -> bool:
            now, then = self._trace(slot), self._traces.get(slot.path, MISSING)
            return type(now) is not type(then) or bool(now != then)

        return [it for it in self._slots() if it.path in always or differs(it)]

    def encode(self, always: Collection[str]) -> tuple[dict[str, Any], dict[str, str]]:
        """Return the forms of what has changed, and a word on each that can't be saved."""
        slots, forms, first = self.changed(always), dict[str, Any](), dict[int, str]()
        lost = {it: what for it in self._slots() if (what := self._hidden_state(it.get()))}
        for slot in slots:
            try:
                forms[slot.path] = form = self._form(slot)
            except Unsavable as error:
                culprit, what = error.args
                lost[slot] = (
                    "" if isinstance(culprit, _MADE_ANEW) or id(culprit) in self._late else what
                )
                continue
            is_new = type(form) is tuple and form[0] in ("items", "object") and not form[1]
            if is_new and (other := first.setdefault(id(slot.get()), slot.path)) != slot.path:
                forms[slot.path] = "alias", None, other
        # A flag may say that such a thing has been made, which it must be again.
        owners, named = {id(it.owner) for it in lost}, any(lost.values())
        has_new_hooks = users_hooks_in(self._module) > self._hooks
        for slot in (it for it in slots if has_new_hooks or id(it.owner) in owners):
            was_none = self._traces.get(slot.path, MISSING) is None and self.held.has_an_environment
            if (was_none or isinstance(slot.get(), bool)) and slot.path in forms:
                del forms[slot.path]
                lost[slot] = "which may say that this is set up" if named else ""
        return forms, self._worth_naming(lost)

    def _form(self, slot: Slot) -> Any:
        if not self.held.shows_its_state(slot.owner):
            raise Unsavable(slot.owner, f"part of a {type(slot.owner).__name__}")
        if slot.get() is MISSING:
            return "deleted", None, None
        most = parts.MOST_BYTES if slot.path.startswith("data.") else MOST_BYTES
        return self.forms.encode(slot.get(), most, of_a_buffer=slot.is_buffer)

    def _hidden_state(self, value: Any) -> str:
        kind = type(value)
        if issubclass(kind, _MADE_ANEW) or self.forms.has_own_state(value):
            return ""
        is_iterator = hasattr(kind, "__next__")
        return "an iterator" if is_iterator else "an environment" if is_environment(kind) else ""

    def _worth_naming(self, lost: dict[Slot, str]) -> dict[str, str]:
        """Spare a note for the data's caches, and for what the user's own hooks mention."""
        codes = self.held.users_code() if lost else ()
        mentioned = {name for it in codes if it.co_name in _SAVING for name in it.co_names}
        return {
            it.path: what
            for it, what in lost.items()
            if what
            and not it.path.startswith("data.")
            and it.path.split(".")[1].partition("[")[0] not in mentioned
        }

    @torch.no_grad()
    def decode(self, slot: Slot, form: Any) -> None:
        if type(form) is tuple and form[0] == "alias":
            other = self.held.slot_at(form[2])
            slot.set(other.get() if other else slot.get())
        elif type(form) is tuple and form[0] == "deleted":
            slot.set(MISSING)
        else:
            slot.set(self.forms.decode(form, self._device, slot.get()))

    def put_back(self, but: Collection[str]) -> None:
        """Undo the changes of what was an atom or empty, unless it could not have been saved."""
        forms = self.encode(())[0]
        for slot in (it for it in self.changed() if it.path in forms and it.path not in but):
            then, now = self._traces.get(slot.path, ()), slot.get()
            if type(then) is not tuple:  # an atom is its own trace
                slot.set(then)
            elif then == (type(now), ()):
                with suppress(AttributeError):
                    now.clear()

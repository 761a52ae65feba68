"""Keep what training batches change, such as lists, counters and buffers, that of one process.

In a few rounds the ranks look at all that the user's objects hold, around each call for a batch.
What they find is from then on combined in every round. In between, each rank only notes what else
its batches touch, and the ranks catch up with that before they next look, validate or end an epoch.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden

from ...common.config.settings import Way
from ...parallel.batch_order import BatchOrder, Number
from ...parallel.changes import Before, Change, applied
from ..compat import loop_events
from ..compat.counted_hooks import keeps_time
from ..compat.ddp import CompletingDDP
from ..compat.flight_recorder import collectives_begun
from ..compat.hook_calls import hook_calls
from ..compat.strategies import SHARDING
from ..compat.turn_loop import in_rounds
from ..safeguards.alarm import Alarm
from ..steps import Steps
from .findings import Findings
from .held import Held
from .ledger import Call, Entry, Ledger, Report
from .parts import Slot
from .sites import BATCH_HOOKS, TRANSFERS, constant_steps

_MOST_ROUNDS_UNSEEN = 1024


class BatchState(Callback, loop_events.LoopListener):
    def __init__(self, steps: Steps, alarm: Alarm, ways: Way | dict[str, Way] | None) -> None:
        self._steps, self._alarm, self._ways = steps, alarm, ways

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._trainer, findings = trainer, Findings(trainer, self._steps, self._alarm)
        self._ledger = Ledger(trainer.strategy.root_device, findings, self._ways)
        self._rounds = self._looks_until = 0
        self.looks = self._is_inside = self._transfers = self._plays = False
        self._at_the_look: dict[str, Before] | None = None
        self._touched: dict[str, Call] = {}  # since then
        self._order, self._transferring = BatchOrder(), ExitStack()
        self._latest: dict[str, Number] = {}  # this rank's last batch that has touched each
        loop_events.listen(trainer, self)
        hook_calls(trainer).add(self._around, BATCH_HOOKS.__contains__)

    @property
    def is_combined(self) -> bool:
        """Tell whether the ranks have something of all batches, and nothing that is carried."""
        actions = {it.action for it in self._ledger.entries.values() if it.rounds}
        kept = (self._ledger.entries[it].action for it in self._ledger.own)
        return "combine" in actions and "stop" not in kept

    def before_first_epoch(self) -> None:
        """A counter of batches is known beforehand, so that even the first round can read it."""
        module, held = self._trainer.lightning_module, Held(self._trainer, copies=False)
        for name, step in constant_steps(module.training_step).items():
            slot = held.slot_at(f"model.{name}")
            is_number = type(value := getattr(module, name, None)) in (int, float)
            if slot and is_number and not held.has_an_environment:
                slot.set(value)
                call = "model", "training_step"
                self._ledger.entries[slot.path] = Entry(calls={call}, pace=Change("add", step))

    def before_first_batch(self) -> None:
        self._looks_until = self._rounds + 1
        owners = filter(None, (self._trainer.lightning_module, vars(self._trainer)["datamodule"]))
        self._transfers = any(is_overridden(name, it) for it in owners for name in TRANSFERS)

    def after_fetch(self, number: int | None) -> None:
        self._number = None if number is None else (self._trainer.current_epoch, number)
        self._rounds += 1
        is_due = self._rounds.bit_count() == 1 or not self._rounds % _MOST_ROUNDS_UNSEEN
        self.looks = is_due or self._rounds <= self._looks_until or self._ledger.has_new_objects
        self._ledger.has_new_objects = False
        if self.looks:
            self._catch_up()
        elif self._at_the_look is None:
            self._at_the_look = self._look()
        if self._transfers:  # Lightning calls those hooks next
            self._transferring.enter_context(self._observed(Call("model", TRANSFERS[-1], True)))

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        if self._transfers:
            self._transferring.close()

    def _look(self) -> dict[str, Before]:
        ledger = self._ledger
        held = ledger.uses.held = Held(self._trainer, copies=False)
        ledger.slots = held.data_slots()
        self._parts = held.quick_parts(ledger.slots)
        if self._plays or held.has_an_environment:
            self._parts = []
            ledger.slots = {path: it for path, it in ledger.slots.items() if it.is_buffer}
        wanted = held.affordable(ledger.slots, always=ledger.entries.keys())
        return {it: ledger.before(it) for it in wanted if it not in ledger.own}

    def _around(self, owner: object, hook: str, call: Callable[[], Any]) -> Any:
        if hook == "training_step" and not (self.looks or self._ledger.entries):
            return self._only_noted(call)
        turns = in_rounds(self._trainer)
        counts_time = hook != "training_step" and keeps_time(owner, hook)
        if self._is_inside or (counts_time and turns and turns.counted_hooks is not None):
            return call()
        self._is_inside = True
        try:
            name = owner.state_key if isinstance(owner, Callback) else "model"
            with self._observed(Call(name, hook, not counts_time)):
                return call()
        finally:
            self._is_inside = False

    def _only_noted(self, step: Callable[[], Any]) -> Any:
        """Most modules keep nothing, and a small one's rate would show any more work."""
        for part in self._parts:
            part.renew()
        self._is_inside = True
        try:
            result = step()
        finally:
            self._is_inside = False
        if changed := self._changed():
            shares = not self._has_exchanged("training_step", 0)
            self._note(changed, Call("model", "training_step", shares), {})
        return result

    def _changed(self) -> list[Slot]:
        return [slot for part in self._parts for slot in part.changed() if slot.is_data()]

    @contextmanager
    def _observed(self, it: Call) -> Iterator[None]:
        ledger = self._ledger
        known = self._known(it)
        befores = (
            self._look()
            if self.looks
            else {k: ledger.before(k) for k in known if k in ledger.slots}
        )
        starts = befores | self._moved_ahead(it) if befores else {}
        heard = [ledger.slots[k] for k in ledger.entries if k in ledger.slots] if self.looks else []
        for part in self._parts:
            part.renew()
        collectives = collectives_begun() if it.hook != "training_step" else 0
        with ledger.uses.hearing(heard, it.hook) if heard else nullcontext():
            yield
        changed = self._changed()
        if changed or known or self.looks:
            it = it._replace(shares=it.shares and not self._has_exchanged(it.hook, collectives))
            unseen = self._note(changed, it, befores)
            if self.looks:
                self._exchange(starts, befores, unseen, self._number)
            elif known:
                changes = ledger.changes(starts)
                ledger.exchange(Report(self._number, changes, dict.fromkeys(changes, it)), befores)

    def _known(self, call: Call) -> list[str]:
        """Return what all ranks exchange after this call."""
        entries = (it for it in self._ledger.entries.items() if it[0] not in self._ledger.own)
        return [path for path, it in entries if (it.calls and call.shares) or call[:2] in it.calls]

    def _moved_ahead(self, call: Call) -> dict[str, Before]:
        """Set each counter to where the round's earlier batches leave it."""
        turns, ledger, starts = in_rounds(self._trainer), self._ledger, {}
        ahead = self._trainer.global_rank
        if turns:
            ahead = 0 if turns.own is None else turns.own - turns.numbers.start
        for path, entry in ledger.entries.items() if ahead else ():
            if entry.pace and call[:2] in entry.calls and (slot := ledger.slots.get(path)):
                for _ in range(ahead):
                    slot.set(applied(slot.get(), entry.pace))
                starts[path] = slot.before()
        return starts

    def _has_exchanged(self, hook: str, collectives: int) -> bool:
        strategy = self._trainer.strategy
        if hook == "training_step":
            return isinstance(strategy.model, CompletingDDP) and strategy.model.exchanges_in_forward
        return collectives_begun() != collectives and not isinstance(strategy, SHARDING)

    def _note(self, changed: list[Slot], call: Call, befores: dict[str, Before]) -> dict[str, Call]:
        """Return the call for each attribute that it may have changed."""
        ledger = self._ledger
        for slot in changed:
            if slot.path not in ledger.slots:  # it is new
                ledger.slots[slot.path] = slot
                (befores if self.looks else self._at_the_look or {})[slot.path] = slot.at_first()
            if self._number is not None:
                self._latest[slot.path] = self._number
            entry = ledger.entries.get(slot.path)
            if not self.looks and (entry is None or (entry.action == "alike" and not entry.calls)):
                self._touched[slot.path] = call
                if isinstance(items := slot.get(), list):
                    self._order.note(slot.path, len(items), self._number or ())
        return dict.fromkeys([*befores, *(it.path for it in changed)], call)

    def _exchange(
        self,
        starts: dict[str, Before],
        befores: dict[str, Before],
        calls: dict[str, Call],
        number: Number | None,
    ) -> None:
        ledger, known = self._ledger, len(self._ledger.entries)
        changes = ledger.changes(befores | starts)
        uncopied = calls.keys() - befores.keys() - ledger.own
        changes |= {it: Change("unknown", ledger.slots[it].trace()) for it in sorted(uncopied)}
        plays = self._plays or (bool(changes) and Held(self._trainer, False).has_an_environment)
        changes = {k: it for k, it in changes.items() if ledger.slots[k].is_buffer or not plays}
        report = Report(number, changes, {k: it for k, it in calls.items() if k in changes})
        report.uses = {
            k: ledger.uses_of(k) for k in (*changes, *ledger.entries) if k in ledger.slots
        }
        for path in changes.keys() & self._touched.keys():
            items, change = ledger.slots[path].get(), changes[path]
            if change.kind == "append" and isinstance(items, list):
                report.numbers[path] = self._order.numbers(path, len(items))[-len(change.by) :]
        ledger.exchange(report, befores)
        self._plays = plays
        self._at_the_look, self._touched, self._order = None, {}, BatchOrder()
        if len(ledger.entries) > known:  # to hear how it is used
            self._looks_until = self._rounds + 1
        if isinstance(wrapper := self._trainer.strategy.model, CompletingDDP):
            apart = (
                k for k, it in ledger.entries.items() if it.action == "leave" or k in ledger.own
            )
            wrapper.keeps_own_buffers = any(
                ledger.slots[k].is_buffer for k in apart if k in ledger.slots
            )

    def _catch_up(self) -> None:
        """Combine what has begun to change since the last look."""
        if (then := self._at_the_look) is not None:
            ledger = self._ledger
            buffers = {k for k, it in ledger.slots.items() if it.is_buffer} - ledger.entries.keys()
            befores = {k: it for k, it in then.items() if k in buffers or k in self._touched}
            self._exchange_touched(befores)

    def _exchange_touched(self, befores: dict[str, Before]) -> None:
        number = max((self._latest.get(it, ()) for it in self._touched), default=())
        self._exchange({}, befores, self._touched, number)

    def before_validation(self) -> None:
        self._catch_up()
        self._ledger.take_the_latest(self._latest)
        self._latest = {}

    after_last_batch = before_saving = before_validation

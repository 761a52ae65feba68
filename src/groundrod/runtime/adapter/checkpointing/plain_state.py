"""Bring back the attributes that training has changed, unless the user's own hooks do."""

from collections.abc import Collection
from contextlib import ExitStack
from typing import Any, TypedDict

from lightning.pytorch import Trainer

from ...common.errors import first_few
from ...parallel import peers
from ...parallel.checksum import checksum
from ..compat import loop_events
from ..compat.assignments import hearing_assignments
from ..state.held import Held
from .baseline import Baseline

_MOST_NAMED = 6


class PlainValues(TypedDict):
    """One rank's. This is part of the run format."""

    forms: dict[str, Any]  # by their paths
    shared: list[str]  # the paths of further ones, which are rank 0's
    lost: dict[str, str]  # a word on each that could not be saved


class PlainState(loop_events.LoopListener):
    _baseline: Baseline

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._earlier: Baseline | None = None  # from before the sanity check, or the user's hooks
        self._always: set[str] = set()  # the paths of what had changed before the baseline
        self._users: set[str] = set()  # and of what their hooks have restored
        self._late: list[object] = []
        self._named: set[str] = set()
        self._saved: dict[str, Any] | None = None
        self._lost: dict[str, str] = {}
        self._loading = ExitStack()
        loop_events.listen(trainer, self)

    def before_validation_loaders(self) -> None:
        if self._trainer.sanity_checking:  # which a resume leaves out
            self._earlier = Baseline(self._trainer)

    def before_fit_loop(self) -> None:
        if self._earlier:
            known = {*map(id, self._earlier.held.objects.values())}
            now = Held(self._trainer, copies=False).objects.values()
            self._late = [it for it in now if id(it) not in known]
        self._always |= {it for it in self._changed_since() if not it.startswith("data.")}

    def _changed_since(self) -> list[str]:
        earlier, self._earlier = self._earlier, None
        return [it.path for it in earlier.changed()] if earlier else []

    def begin(self) -> None:
        """Call this when the hooks that start training have run."""
        self._baseline = Baseline(self._trainer, self._late)

    def capture(self) -> PlainValues:
        """All ranks call this together."""
        forms, lost = self._baseline.encode(self._always)
        self._name(lost, "no checkpoint can hold")
        shared = []
        if self._trainer.world_size > 1:
            sums = {path: checksum(self._baseline.forms.trace(it)) for path, it in forms.items()}
            firsts = peers.gather(sums)[0]
            if self._trainer.global_rank:
                shared = [path for path, it in sums.items() if it and firsts.get(path) == it]
        own = {path: it for path, it in forms.items() if path not in shared}
        return {"forms": own, "shared": shared, "lost": lost}

    def _name(self, lost: dict[str, str], problem: str) -> None:
        new = [f"{path} ({what})" for path, what in lost.items() if path not in self._named]
        self._named |= lost.keys()
        if new and self._trainer.is_global_zero:
            print(
                f"note: {problem} {first_few(new, _MOST_NAMED)}. A resume starts that anew, "
                "unless you save it in on_save_checkpoint() or in a callback's state_dict().",
                flush=True,
            )

    # The rest is in the order in which a resumed run comes to it.

    def watch_loading(self, ranks: list[PlainValues] | None) -> None:
        """Call this before the user's hooks get the checkpoint, to see what they set."""
        if ranks is None:
            return
        own = ranks[self._trainer.global_rank if self._trainer.global_rank < len(ranks) else 0]
        self._saved = {it: ranks[0]["forms"][it] for it in own["shared"]} | own["forms"]
        self._lost, self._earlier = own["lost"], Baseline(self._trainer)
        objects, wanted = self._earlier.held.objects, {it.rpartition(".")[0] for it in self._saved}
        owners = {id(objects[path]): path for path in wanted & objects.keys()}
        self._loading = hearing_assignments(
            {type(objects[path]) for path in owners.values()},
            lambda owner, name: self._users.add(f"{owners.get(id(owner))}.{name}"),
        )

    def end_loading(self) -> None:
        self._loading.close()
        self._users.update(self._changed_since())

    def restore(self, given_anew: Collection[tuple[int, str]], is_early: bool = False) -> None:
        """`given_anew` has what a changed setting has made, by its table's id and its name.

        What `is_early`, for the hooks that make loaders, may not all be there yet.
        """
        if self._saved is None:
            return
        baseline, failed = Baseline(self._trainer) if is_early else self._baseline, dict(self._lost)
        for path, form in sorted(self._saved.items(), key=lambda it: _is_alias(it[1])):
            if (slot := baseline.held.slot_at(path)) is None:
                failed[path] = "which the code no longer has"
            elif (id(slot.table), slot.name) not in given_anew:
                self._always.add(path)
                try:
                    if path not in self._users:
                        baseline.decode(slot, form)
                except (LookupError, AttributeError, TypeError, ValueError, RuntimeError):
                    failed[path] = "which no longer fits the code"
        self._name({} if is_early else failed, "the checkpoint can't give back")

    def trained(self) -> set[int]:
        """Return the ids of the module's objects that training had changed, and of their owners."""
        objects = Held(self._trainer, copies=False).objects
        paths = [it for it in (*(self._saved or ()), *self._lost) if it.startswith("model.")]
        paths += [it.rpartition(".")[0] for it in paths]
        return {id(objects[it]) for it in paths if it in objects}

    def restore_again(self, given_anew: Collection[tuple[int, str]]) -> None:
        """Undo the hooks that have started the epoch a second time."""
        if self._saved is not None:
            self._baseline.put_back(but={*self._always, *self._users, *self._lost})
            self.restore(given_anew)


def _is_alias(form: Any) -> bool:
    return type(form) is tuple and form[0] == "alias"

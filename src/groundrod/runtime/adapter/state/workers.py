"""Give Hogwild's workers all batches' lists and counters when they meet at an epoch's end."""

from .callback import BatchState


class WorkersState(BatchState):
    """Only what `on_train_epoch_end` uses, and no batch reads. The rest is a worker's own."""

    def after_fetch(self, number: int | None) -> None:
        self._number = self._trainer.current_epoch, number or 0
        if self._at_the_look is None:
            self._ledger.entries.clear()
            self._at_the_look = self._look()

    def before_first_epoch(self) -> None: ...
    def before_validation(self) -> None: ...
    def after_last_batch(self) -> None: ...
    def before_saving(self) -> None: ...

    def before_epoch_hooks(self) -> None:
        ledger, then = self._ledger, self._at_the_look or {}
        self._touched = {k: it for k, it in self._touched.items() if k in then and self._adds_up(k)}
        if self._at_the_look is None:  # it has had no batch
            self._look()
        ledger.entries.clear()
        self._exchange_touched({it: then[it] for it in self._touched})

    def _adds_up(self, path: str) -> bool:
        ledger = self._ledger
        uses = ledger.uses_of(path)
        is_wanted = any(it.function == "on_train_epoch_end" for it in uses.sites)
        return is_wanted and not (uses.stale or ledger.slots[path].is_buffer)

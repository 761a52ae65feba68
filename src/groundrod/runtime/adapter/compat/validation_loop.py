"""Have Lightning's validation loop pass every batch of one process, and compute this rank's.

It can also go through its batches a second time, without the hooks that come before them.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Protocol
from unittest.mock import patch

from lightning.pytorch import Trainer
from lightning.pytorch.loops import _EvaluationLoop, evaluation_loop
from lightning.pytorch.trainer.connectors.data_connector import _parse_num_batches
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

from .patching import mix_into


class StartAgain(Exception):
    """All ranks raise this together, at the end of a loader."""


class Leader(Protocol):
    def readers(self, loaders: list[Any], limited: Callable[[float], float]) -> list[Any]:
        """Return what to read for each loader, with a `length`. `limited` applies the limit."""

    def hooks(self) -> AbstractContextManager[Any]:
        """It surrounds the hooks before the batches, and those after them."""

    def step(self, compute: Callable[[Any], None], item: Any, loader: int, number: int) -> None: ...
    def end(self) -> None: ...


def lead_validation(trainer: Trainer, leader: Leader | None) -> None:
    """Call it after `listen`, so that the loop's events surround all of this."""
    vars(mix_into(trainer.fit_loop.epoch_loop.val_loop, _Led))["leader"] = leader


def takes_one_batch_at_a_time(trainer: Trainer) -> bool:
    """Tell whether each step gets one batch of one loader."""
    step = trainer.lightning_module.validation_step
    fetches = is_param_in_hook_signature(step, "dataloader_iter", explicit=True)
    return trainer.fit_loop.epoch_loop.val_loop._is_sequential and not fetches


class StepLogs:
    """Keeps what steps send to the loggers within the block, since only rank 0's are heard."""

    def __init__(self, trainer: Trainer) -> None:
        self._connector = trainer._logger_connector
        self.kept: list[tuple[int, dict[str, Any]]] = []

    def __enter__(self) -> None:
        vars(self._connector)["log_metrics"] = self._keep

    def __exit__(self, *error: object) -> None:
        del vars(self._connector)["log_metrics"]

    def _keep(self, metrics: dict[str, Any], step: int) -> None:
        if metrics:
            self.kept.append((step, {name: float(it) for name, it in metrics.items()}))

    def send(self, kept: list[tuple[int, dict[str, Any]]]) -> None:
        for step, metrics in sorted(kept, key=lambda it: it[0]):
            self._connector.log_metrics(metrics, step)


class _Led(_EvaluationLoop):
    leader: Leader | None
    _is_again = False

    def run(self) -> Any:
        if not self.leader:
            return super().run()
        seen, self._is_again = self._seen_batches_per_dataloader.copy(), False
        try:
            try:
                return super().run()
            except StartAgain:
                self._seen_batches_per_dataloader, self._is_again = seen, True
            self.trainer._logger_connector.epoch_end_reached()
            self._results.forget_batches()  # type: ignore[attr-defined]
            return super().run()
        finally:
            self.leader.end()

    def setup_data(self) -> None:
        if not self._is_again:
            super().setup_data()

    def reset(self) -> None:
        leader, combined = self.leader, self._combined_loader
        if not leader or combined is None:
            return super().reset()
        select, loaders = vars(evaluation_loop)["_select_data_fetcher"], combined.flattened
        limit = partial(
            _parse_num_batches, self._stage, limit_batches=self.trainer.limit_val_batches
        )

        def fetcher(*arguments: Any) -> Any:
            readers = combined._flattened = leader.readers(loaders, limit)
            self._max_batches = [it.length for it in readers]
            return select(*arguments)

        try:
            with patch.object(evaluation_loop, "_select_data_fetcher", fetcher):
                return super().reset()
        finally:
            combined._flattened = loaders

    def on_run_start(self) -> None:
        if not self.leader:
            super().on_run_start()
        elif not self._is_again:
            with self.leader.hooks():
                super().on_run_start()
        self._is_again = False

    def _evaluation_step(
        self, batch: Any, batch_idx: int, dataloader_idx: int, dataloader_iter: Any
    ) -> None:
        stock, rest = super()._evaluation_step, (batch_idx, dataloader_idx, dataloader_iter)
        if not self.leader:
            return stock(batch, *rest)
        seen = self._seen_batches_per_dataloader[dataloader_idx]
        several = self._is_sequential and self.num_dataloaders > 1
        self._results.dataloader_idx = dataloader_idx if several else None
        self.leader.step(lambda own: stock(own, *rest), batch, dataloader_idx, batch_idx)
        if not self.trainer.sanity_checking:
            self._has_run, self._seen_batches_per_dataloader[dataloader_idx] = True, seen + 1
        return None

    def on_run_end(self) -> Any:
        if not self.leader:
            return super().on_run_end()
        with self.leader.hooks():
            return super().on_run_end()

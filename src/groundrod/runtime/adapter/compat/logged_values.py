"""Save and restore what `self.log` and torchmetrics have gathered in the current epoch.

Lightning's checkpoints leave these out, so an epoch's mean would cover only the batches after a
resume. They live in the loop's private result collection.
"""

from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer

from .patching import replace

_COUNTS = ("_update_count", "_num_vals_seen")


def epoch_logs(trainer: Trainer) -> list[dict[str, Any]]:
    """Return what `self.log(on_epoch=True)` has gathered, as one call of it for each name."""
    calls = []
    for _, result in trainer.fit_loop.epoch_loop._results.valid_items():
        meta = result.meta
        if meta.on_epoch and not meta.fx.endswith(("epoch_start", "epoch_end", "train_start")):
            same = ("fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "metric_attribute")
            count = int(getattr(result, "cumulated_batch_size", 1))
            calls.append(
                {name: getattr(meta, name) for name in same}
                | {"value": result.value.detach().cpu() / count if result.is_tensor else None}
                | {"batch_size": count, "reduce_fx": meta.reduce_fx.__name__}
                | {"sync_dist": meta.sync.should, "rank_zero_only": meta.sync.rank_zero_only}
                | {"add_dataloader_idx": meta.add_dataloader_idx}
            )
    return calls


def restore_epoch_logs(module: LightningModule, calls: list[dict[str, Any]]) -> None:
    """Make those calls, each as if from the hook that logged the name."""
    # Or the next call would reset them.
    replace(module.trainer._logger_connector, "_first_loop_iter", False)
    for arguments in map(dict, calls):
        replace(module, "_current_fx_name", arguments.pop("fx"))
        if arguments["value"] is None:
            arguments["value"] = module.get_submodule(arguments["metric_attribute"])
        module.log(**arguments)
    module._current_fx_name = None


def forget_epoch_logs(trainer: Trainer) -> None:
    """Drop the names too, which Lightning would keep with empty values for the next epoch."""
    trainer.fit_loop.epoch_loop._results.clear()


def restore_metric(metric: Any, state: dict[str, Any]) -> None:
    """Set a metric's state, and count it as updated, or `compute` would warn that it wasn't."""
    vars(metric).update(state)
    metric._update_count = max(1, metric._update_count)


def merged_state(metric: Any, states: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the state of a metric that has had the updates of several ranks, as a sync would."""
    merged = dict(states[0])
    for name, reduction in metric._reductions.items() if len(states) > 1 else ():
        parts = [state[name] for state in states]
        if isinstance(parts[0], list):
            merged[name] = [item for part in parts for item in part]
        elif reduction is not None:
            merged[name] = reduction(torch.stack(parts))
    return merged


def whole_state(metric: Any) -> dict[str, Any]:
    """Return a metric's state with its counts, such as a window's place."""
    counts = {name: vars(metric)[name] for name in _COUNTS if name in vars(metric)}
    return {**metric.metric_state, **counts}


def validation_names(trainer: Trainer) -> set[str]:
    """Return the names that this validation has logged.

    In the sanity check, Lightning keeps those of several loaders out of `callback_metrics`.
    """
    results = trainer.fit_loop.epoch_loop.val_loop._results
    return {name for each in results.values() for name in results._forked_name(each, on_step=False)}

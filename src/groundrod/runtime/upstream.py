"""Every use of a private name of Lightning. A test says which one an upgrade moved."""

from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.core import module as core_module
from lightning.pytorch.loops import (
    _EvaluationLoop,
    _FitLoop,
    _TrainingEpochLoop,
    training_epoch_loop,
)
from lightning.pytorch.profilers import PassThroughProfiler
from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultMetric
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor, compiler


class ObservedTrainer(Trainer):
    """Has hooks in each rank, from its first moment. Callbacks don't, under spawn and fork."""

    def on_rank_start(self) -> None: ...
    def on_rank_error(self, error: Exception) -> None: ...
    def on_rank_end(self) -> None: ...

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        # Lightning's SIGTERM handler calls a collective, in the middle of whatever is running.
        vars(self._signal_connector)["register_signal_handlers"] = _nothing
        trim_step_overhead()
        self.on_rank_start()
        try:
            result = super()._run(*args, **kwargs)
        except Exception as error:
            self.on_rank_error(error)
            raise
        self.on_rank_end()
        return result


def _nothing() -> None:
    pass


@cache
def trim_step_overhead() -> None:
    """Spare each step the work that changes nothing, which adds up for a small model."""
    remembered = compiler.disable(lru_cache(4)(is_param_in_hook_signature))
    for user in (training_epoch_loop, core_module):  # each asks its own question of training_step
        vars(user)["is_param_in_hook_signature"] = remembered
    move = _ResultMetric.to

    def move_if_elsewhere(result: Any, *args: Any, **kwargs: Any) -> Any:
        there = result.is_tensor and args == (result.value.device,)
        return result if there else move(result, *args, **kwargs)

    _ResultMetric.to = move_if_elsewhere  # type: ignore[method-assign,assignment]
    _call_directly("_call_callback_hooks", lambda trainer: trainer.callbacks, with_trainer=True)
    _call_directly("_call_lightning_module_hook", lambda trainer: [trainer.lightning_module])
    _call_directly("_call_strategy_hook", lambda trainer: [trainer.strategy])


def _call_directly(
    dispatcher: str, owners: Callable[[Any], list[Any]], with_trainer: bool = False
) -> None:
    """Lightning names and times about 70 hook calls a step, even when there is no profiler."""
    stock = vars(call)[dispatcher]

    def dispatch(trainer: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        module, result = trainer.lightning_module, None
        special = "monitoring_callbacks" in kwargs or "pl_module" in kwargs or module is None
        if special or type(trainer.profiler) is not PassThroughProfiler:
            return stock(trainer, name, *args, **kwargs)
        args = (trainer, module, *args) if with_trainer else args
        state = vars(module)  # past nn.Module's slow __setattr__
        outer, state["_current_fx_name"] = state["_current_fx_name"], name
        for owner in owners(trainer):
            if callable(hook := getattr(owner, name)):
                result = hook(*args, **kwargs)
        state["_current_fx_name"] = outer
        return result

    vars(call)[dispatcher] = dispatch


def call_interrupt_hooks(trainer: Trainer) -> None:
    """`on_exception` everywhere, and the loggers' `finalize`, as after Ctrl-C."""
    call._interrupt(trainer, KeyboardInterrupt())


def write_count(tensor: Tensor) -> int:
    return tensor._version


def syncs_batchnorm(strategy: ParallelStrategy) -> bool:
    return strategy._layer_sync is not None


def set_global_step(trainer: Trainer, step: int) -> None:
    loop = trainer.fit_loop.epoch_loop
    if trainer.lightning_module.automatic_optimization:
        progress = loop.automatic_optimization.optim_progress.optimizer.step
    else:
        progress = loop.manual_optimization.optim_step_progress
    progress.total.ready = progress.total.completed = step


def validate_within_epoch(trainer: Trainer) -> None:
    """What the epoch loop does when validation is due."""
    first_batch = trainer._logger_connector._first_loop_iter
    trainer.validating = True
    trainer.fit_loop.epoch_loop.val_loop.run()
    trainer.training = True
    trainer._logger_connector._first_loop_iter = first_batch


def batches_done(trainer: Trainer) -> tuple[int, bool]:
    """In this epoch, and whether that was all of them."""
    loop = trainer.fit_loop.epoch_loop
    return loop.batch_progress.current.completed, loop._num_ready_batches_reached()


def train_loaders(trainer: Trainer) -> list[Any]:
    combined = trainer.fit_loop._combined_loader
    return combined.flattened if combined else []


def begin_at_epoch(trainer: Trainer, epoch: int) -> None:
    """Switch off Lightning's own way to restart, which skips hooks and replays samples."""
    loop = trainer.fit_loop
    loop.epoch_progress.reset()
    loop.epoch_progress.increment_by(epoch)
    for each in (loop, loop.epoch_loop, loop.epoch_loop.val_loop):
        each.on_iteration_done()


def continue_at_batch(trainer: Trainer, done: int, last: bool) -> None:
    """Once the loaders know their positions."""
    loop = trainer.fit_loop
    assert loop._combined_loader
    assert loop._data_fetcher
    loop._combined_loader._load_state_dicts(loop._combined_loader_states_to_load)
    iter(loop._data_fetcher)
    loop._data_fetcher.fetched += done
    loop.epoch_loop.batch_progress.current.increment_by(done)
    loop.epoch_loop.batch_progress.is_last_batch = last


def finish_batch(trainer: Trainer) -> None:
    """What follows a batch: validation, if it is due."""
    assert trainer.fit_loop._data_fetcher
    trainer.fit_loop.epoch_loop.on_advance_end(trainer.fit_loop._data_fetcher)


def epoch_logs(trainer: Trainer) -> list[dict[str, Any]]:
    """What `self.log(on_epoch=True)` has gathered in this epoch, as one call for each name."""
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
    module.trainer._logger_connector._first_loop_iter = False  # or the next call would reset them
    for arguments in map(dict, calls):
        module._current_fx_name = arguments.pop("fx")
        if arguments["value"] is None:
            arguments["value"] = module.get_submodule(arguments["metric_attribute"])
        module.log(**arguments)
    module._current_fx_name = None


def forget_epoch_logs(trainer: Trainer) -> None:
    trainer.fit_loop.epoch_loop._results.clear()


def restore_metric(metric: Any, state: dict[str, Any]) -> None:
    vars(metric).update(state)
    metric._update_count = max(1, metric._update_count)


class LoopHooks:
    """Moments in the training loop for which Lightning has no hook, in their order."""

    def before_fit_loop(self) -> None: ...
    def before_epoch(self) -> None: ...  # after on_train_epoch_start
    def before_first_batch(self) -> None: ...
    def before_batch(self) -> None: ...  # before it is fetched
    def after_batch(self) -> None: ...
    def before_validation(self) -> None: ...
    def after_validation(self) -> None: ...
    def after_last_batch(self) -> None: ...  # before on_train_epoch_end
    def after_epoch(self) -> None: ...  # when its schedulers have stepped and its logs are written
    def at_meeting(self) -> None: ...  # of hogwild's workers, when one has called it


def hook_into_loops(trainer: Trainer, hooks: LoopHooks) -> None:
    """Also stops the broadcast before each batch, which keeps ranks in lockstep."""
    fit = trainer.fit_loop
    loops = {fit: _Fit, fit.epoch_loop: _Epoch, fit.epoch_loop.val_loop: _Validation}
    for loop, hooked in loops.items():
        loop.__class__ = hooked
        vars(loop).setdefault("hooks", {})[type(hooks)] = hooks


def call_hooks(trainer: Trainer, name: str) -> None:
    assert isinstance(trainer.fit_loop, _Hooked)
    trainer.fit_loop.call(name)


class _Hooked:
    hooks: dict[type, LoopHooks]
    trainer: Trainer

    def call(self, name: str) -> None:
        callbacks = vars(self.trainer)["callbacks"]  # Lightning's finders take ours out for a while
        for hooks in self.hooks.values():
            if hooks in callbacks or not isinstance(hooks, Callback):
                getattr(hooks, name)()


class _Fit(_FitLoop, _Hooked):
    def run(self) -> None:
        self.call("before_fit_loop")
        super().run()

    def on_advance_end(self) -> None:
        super().on_advance_end()
        self.call("after_epoch")


class _Epoch(_TrainingEpochLoop, _Hooked):
    def _broadcast_sigterm_tensor(self) -> None:
        pass

    def run(self, data_fetcher: Any) -> None:
        self.call("before_epoch")
        super().run(data_fetcher)
        self.call("after_last_batch")

    def on_run_start(self, data_fetcher: Any) -> None:
        super().on_run_start(data_fetcher)
        self.call("before_first_batch")

    def advance(self, data_fetcher: Any) -> None:
        self.call("before_batch")
        super().advance(data_fetcher)
        self.call("after_batch")


class _Validation(_EvaluationLoop, _Hooked):
    def run(self) -> Any:
        if self.trainer.sanity_checking:
            return super().run()
        self.call("before_validation")
        outputs = super().run()
        self.call("after_validation")
        return outputs

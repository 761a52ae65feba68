"""Patches for the Trainers that a script builds, none of which we get to see otherwise."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import BatchSizeFinder, LearningRateFinder
from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector
from lightning.pytorch.utilities.compile import _maybe_unwrap_optimized

from ...common.project import RUNTIME
from .patching import replace
from .trainer import callbacks_of

# It gets the stock method, bound to the Trainer, then the Trainer and the arguments by name.
Handler = Callable[[Callable[..., Any], Trainer, dict[str, Any]], Any]


def intercept(method: str, handler: Handler) -> None:
    """Wrap a method of every Trainer. Its signature stays, which LightningCLI reads."""
    stock = getattr(Trainer, method)
    names = [*inspect.signature(stock).parameters][1:]

    @wraps(stock)
    def intercepted(self: Trainer, *args: Any, **kwargs: Any) -> Any:
        named = dict(zip(names, args, strict=False))
        if len(args) > len(names) or named.keys() & kwargs.keys():
            return stock(self, *args, **kwargs)  # which raises Python's own error
        return handler(partial(stock, self), self, named | kwargs)

    replace(Trainer, method, intercepted)


def module_in(model: Any) -> LightningModule:
    """Return the module that `fit` will train, which `torch.compile` may have wrapped."""
    return _maybe_unwrap_optimized(model)


def is_only_a_search(trainer: Trainer) -> bool:
    """Tell whether this `fit` is the Tuner's, which ends once it has found its value."""
    finders = (BatchSizeFinder, LearningRateFinder)
    return any(isinstance(it, finders) and it._early_exit for it in callbacks_of(trainer))


def place_anew(trainer: Trainer, arguments: dict[str, Any]) -> Callable[[], None]:
    """Give a Trainer the devices and strategy of these arguments. The result undoes that."""
    known = inspect.signature(_AcceleratorConnector).parameters
    swap = partial(_connect, trainer)
    before = trainer._accelerator_connector
    swap(_AcceleratorConnector(**{name: it for name, it in arguments.items() if name in known}))
    return partial(swap, before)


def _connect(trainer: Trainer, connector: _AcceleratorConnector) -> None:
    module, old = trainer.lightning_module, trainer.strategy
    replace(trainer, "_accelerator_connector", connector)
    epoch = trainer.fit_loop.epoch_loop
    for loop in (epoch, epoch.val_loop, trainer.validate_loop, trainer.test_loop):
        loop._results.clear()  # each logged name is tied to the old strategy's `reduce`
    if module is not None:
        trainer.strategy.connect(module)
    if old.optimizers:
        trainer.strategy.optimizers = old.optimizers
        trainer.strategy.lr_scheduler_configs = old.lr_scheduler_configs


@contextmanager
def detaching(trainer: Trainer, others: Iterable[object]) -> Iterator[None]:
    """After the block, take out what `attach` has put in. A script may pickle or reuse it all."""
    kind, io = type(trainer), trainer.strategy.checkpoint_io
    owners = [trainer.strategy, trainer._checkpoint_connector, trainer._signal_connector]
    owners += [*callbacks_of(trainer), *trainer.loggers, *filter(None, others)]
    before = {id(it): dict(vars(it)) for it in owners}
    try:
        yield
    finally:
        trainer.__class__, trainer.strategy.checkpoint_io = kind, io
        for name in ("listeners", "listening", "announcing_loops", "setup_listener", "users_files"):
            vars(trainer).pop(name, None)
        kept = [it for it in callbacks_of(trainer) if id(it) in before or not _is_ours(it)]
        replace(trainer, "callbacks", kept)
        trainer.loggers = [it for it in trainer.loggers if not _is_ours(it)]
        for owner in (*owners, *callbacks_of(trainer)):
            _unpatch(owner, before.get(id(owner), {}))


def _unpatch(owner: object, before: dict[str, Any]) -> None:
    for name, value in list(vars(owner).items()):
        compiled = name in ("training_step", "log") and hasattr(value, "_torchdynamo_orig_callable")
        if callable(getattr(type(owner), name, None)) and (compiled or _is_ours(value)):
            del vars(owner)[name]
            vars(owner).update({name: before[name]} if name in before else {})


def _is_ours(value: Any) -> bool:
    module = str(getattr(value.func if isinstance(value, partial) else value, "__module__", ""))
    return module.startswith(f"{RUNTIME}.")

"""Let parts of the run surround single calls of the user's hooks, which no callback can."""

from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping
from lightning.pytorch.trainer import call

from ...common.user_code import is_foreign_hook
from .loop_events import takes_part
from .patching import deferred, replace, wrap

# It makes one call, from the hook's owner, its name, and a function that goes on with it.
Onlooker = Callable[[Any, str, Callable[[], Any]], Any]
# Likewise, but from the hook itself and its arguments.
Caller = Callable[[object, str, Any, Any], Any]
AROUND_A_BATCH = ("on_train_batch_start", "on_train_batch_end")


class HookCalls:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.of_the_round: Caller | None = None  # for every owner's hooks around a batch
        self._onlookers: dict[type, tuple[Any, Callable[[str], bool]]] = {}
        self._by_name: dict[str, list[Onlooker]] = {}
        self._callbacks: list[Callback] = []  # for which those were found

    def add(self, onlooker: Any, wants: Callable[[str], bool]) -> None:
        """It is a method, and gets the foreign hooks that it `wants`. The first is outermost."""
        self._onlookers[type(onlooker.__self__)] = onlooker, wants
        self._by_name.clear()
        wrap(self._trainer.strategy, "training_step", deferred, self._step)

    def remove(self, onlooker: Any) -> None:
        self._onlookers.pop(type(onlooker.__self__), None)
        self._by_name.clear()

    def onlookers(self, name: str) -> list[Onlooker]:
        if (callbacks := vars(self._trainer)["callbacks"]) is not self._callbacks:
            self._callbacks, self._by_name = callbacks, {}
        if (found := self._by_name.get(name)) is None:
            owners = (self._trainer.lightning_module, *callbacks)
            is_used = any(is_foreign_hook(getattr(it, name, Callback)) for it in owners)
            is_used |= name == "training_step"  # which an idle rank has replaced
            wanting = (it for it, wants in self._onlookers.values() if is_used and wants(name))
            found = [it for it in wanting if takes_part(it.__self__, callbacks)]
            self._by_name[name] = found
        return found

    def _step(self, step: Callable[[], Any]) -> Any:
        if hook_calls(self._trainer, make=False) is not self:
            return step()
        return self._observed(self._trainer.lightning_module, "training_step", step)

    def _observed(self, owner: object, name: str, made: Callable[[], Any]) -> Any:
        for onlooker in reversed(self.onlookers(name)):
            made = partial(onlooker, owner, name, made)
        return made()

    def dispatch(self, owners: list[Any], first: Any, name: str, args: Any, kwargs: Any) -> Any:
        module, result = self._trainer.lightning_module, None
        caller = self.of_the_round if name in AROUND_A_BATCH else None
        outer, vars(module)["_current_fx_name"] = vars(module)["_current_fx_name"], name
        for owner in owners:
            hook = partial(own := getattr(owner, name), *first, **kwargs)
            made = partial(caller, owner, name, hook, args) if caller else partial(hook, *args)
            if is_foreign_hook(own):
                kind = "Callback" if first else "LightningModule"
                with self._trainer.profiler.profile(f"[{kind}]{type(owner).__name__}.{name}"):  # type: ignore[attr-defined]
                    result = self._observed(owner, name, made)
            else:
                result = made()
        vars(module)["_current_fx_name"] = outer
        return result


def hook_calls(trainer: Trainer, make: bool = True) -> Any:
    """Call it once more after the `setup` hooks, during which a dispatcher is only lent."""
    if make:
        _patch_dispatchers()
        vars(trainer)["hook_calls"] = vars(trainer).get("hook_calls") or HookCalls(trainer)
    return vars(trainer).get("hook_calls")


def forget_hook_calls(trainer: Trainer) -> None:
    vars(trainer).pop("hook_calls", None)


def _patch_dispatchers() -> None:
    for name in ("_call_callback_hooks", "_call_lightning_module_hook"):
        if getattr(stock := vars(call)[name], "func", None) is not _dispatch:
            replace(call, name, partial(_dispatch, stock, "callback" in name))


def _dispatch(
    stock: Any, to_callbacks: bool, trainer: Any, name: str, *args: Any, **kw: Any
) -> Any:
    calls = vars(trainer).get("hook_calls")
    if not calls or not (calls.onlookers(name) or (calls.of_the_round and name in AROUND_A_BATCH)):
        return stock(trainer, name, *args, **kw)
    module = kw.pop("pl_module", None) or trainer.lightning_module
    if not to_callbacks:
        return calls.dispatch([module], (), name, args, kw)
    monitors = kw.pop("monitoring_callbacks", None)
    owners = [
        it
        for it in trainer.callbacks
        if monitors in (None, isinstance(it, Checkpoint | EarlyStopping))
    ]
    return calls.dispatch(owners, (trainer, module), name, args, kw)

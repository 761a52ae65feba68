"""Call the user's batch hooks that don't read their batch as often as the run counts batches.

Such a hook keeps time, as one that updates an average of the weights does. Lightning would call it
once in a round, and the rounds depend on the devices.
"""

import dis
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, partial
from types import CodeType
from typing import Any
from unittest.mock import patch

from lightning.pytorch import Callback, Trainer

from ...common.user_code import is_foreign_hook
from .hook_calls import Caller
from .idle_rounds import ARGUMENTS_OF_THE_BATCH, NoBatch

_START, _END = ARGUMENTS_OF_THE_BATCH


class CountedHooks:
    """Serves one round. `at` shows the Trainer as it stands after that many batches."""

    def __init__(
        self,
        trainer: Trainer,
        numbers: range,
        unit: int,
        at: Callable[[int], AbstractContextManager[None]],
    ) -> None:
        self._trainer, self._numbers, self._unit, self._at = trainer, numbers, unit, at
        module, callbacks = trainer.lightning_module, vars(trainer)["callbacks"]
        owners = [*((it, (trainer, module)) for it in callbacks), (module, ())]
        self._hooks = {
            (id(owner), name): partial(getattr(owner, name), *first)
            for owner, first in owners
            for name in ARGUMENTS_OF_THE_BATCH
            if keeps_time(owner, name)
        }

    def __bool__(self) -> bool:
        return bool(self._hooks)

    def call(self, other: Caller, owner: object, name: str, hook: Any, args: Any) -> Any:
        """Stand in for Lightning's call at the round's start or end."""
        if (id(owner), name) not in self._hooks:
            return other(owner, name, hook, args)
        number = self._numbers[0 if name == _START else -1]
        is_due = self._is_due(name, number) or (name == _END and self._trainer.is_last_batch)
        return self._call(name, hook, number) if is_due else None

    def call_within_the_round(self) -> None:
        """Do so after its backward pass, and before the optimizer steps."""
        for number in self._numbers[1:]:
            for name, at in ((_END, number - 1), (_START, number)):
                due = (it for (_, own), it in self._hooks.items() if own == name)
                for hook in due if self._is_due(name, at) else ():
                    with patch.object(self._trainer.lightning_module, "_current_fx_name", name):
                        self._call(name, hook, at)

    def _is_due(self, name: str, number: int) -> bool:
        return (number + (name == _END)) % self._unit == 0

    def _call(self, name: str, hook: Any, number: int) -> Any:
        with self._at(number + 1):
            return hook(*[NoBatch()] * ARGUMENTS_OF_THE_BATCH[name], number // self._unit)


def keeps_time(owner: object, name: str) -> bool:
    hook, first = getattr(owner, name), 3 if isinstance(owner, Callback) else 1
    wanted = name in ARGUMENTS_OF_THE_BATCH and is_foreign_hook(hook)
    code = getattr(inspect.unwrap(hook), "__code__", None) if wanted else None
    return code is not None and _never_reads(code, first, ARGUMENTS_OF_THE_BATCH[name])


@cache
def _never_reads(code: CodeType, first: int, count: int) -> bool:
    names = {*code.co_varnames[first : min(first + count, code.co_argcount)]}
    if len(names) < count and code.co_flags & inspect.CO_VARARGS:
        names.add(code.co_varnames[code.co_argcount + code.co_kwonlyargcount])
    used = {*code.co_cellvars}
    for step in dis.get_instructions(code):
        if "FAST" in step.opname:
            used.update(step.argval if isinstance(step.argval, tuple) else [step.argval])
    return used.isdisjoint(names) and {"locals", "vars"}.isdisjoint(code.co_names)

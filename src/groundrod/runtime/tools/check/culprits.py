"""Look closely at one batch or step, for the user's line behind a difference."""

import dis
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from types import FrameType
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...adapter.loaders.attribute_state import State
from ...common.project import short_path
from ...common.user_code import current_place, is_users_file, own_stack
from .snapshots import attributes_of
from .steps_taken import Sketch
from .take import Observer, observe


@dataclass(frozen=True)
class Computed:
    where: str
    result: Sketch
    names: tuple[set[str], set[str]]  # in the user's lines on the stack, and in their functions


@dataclass(frozen=True)
class Inside:
    """A rank's attributes around its batch, and the operations that its loss has come from."""

    is_the_batch: bool
    attributes: State
    afterwards: State
    operations: list[Computed]


@dataclass(frozen=True)
class Written:
    where: str


class LossTrace(Observer):
    def __init__(self, epoch: int, number: int) -> None:
        self._epoch, self._wanted = epoch, number

    def after_fetch(self, number: int | None) -> None:
        self._open, self._operations = ExitStack(), _Operations()
        self._is_the_batch = (self.trainer.current_epoch, number) == (self._epoch, self._wanted)
        beside = number is not None and number // 2 == self._wanted // 2
        in_its_round = beside and self.trainer.current_epoch == self._epoch
        self._is_seen = self._is_the_batch or (in_its_round and self.trainer.world_size > 1)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._attributes = attributes_of(trainer)

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        if self._is_seen:
            self._before = self._attributes.get()
            self._open.enter_context(self._operations)

    def on_before_backward(self, trainer: Trainer, module: LightningModule, loss: Tensor) -> None:
        self._open.close()
        if self._is_seen:
            states = self._before, self._attributes.get()
            observe(Inside(self._is_the_batch, *states, self._operations.behind(loss)))

    def after_batch(self) -> None:
        self._open.close()


class _Operations(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._made: list[tuple[Computed | None, set[int]]] = []  # with those of its arguments
        self._makers: dict[int, tuple[int, Tensor]] = {}  # by id, which a living tensor keeps

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        given = _tensors((args, [*(kwargs or {}).values()]))
        sources = {self._makers[id(it)][0] for it in given if id(it) in self._makers}
        for tensor in _tensors(result):
            self._makers[id(tensor)] = len(self._made), tensor
            where = current_place()
            seen = Computed(where, Sketch.of(tensor), _names_on_the_stack()) if where else None
            self._made.append((seen, sources))
        return result

    def behind(self, tensor: Tensor) -> list[Computed]:
        needed, found = {self._makers.get(id(tensor), (-1,))[0]}, []
        for number, (seen, sources) in reversed([*enumerate(self._made)]):
            if number in needed:
                needed |= sources
                found += [seen] if seen else []
        return found[::-1]


def _names_on_the_stack() -> tuple[set[str], set[str]]:
    steps = [
        (step.argval, bool(step.positions and step.positions.lineno == line))
        for frame, line in own_stack(sys._getframe())
        if is_users_file(frame.f_code.co_filename)
        for step in dis.get_instructions(frame.f_code)
        if step.opcode in dis.hasname
    ]
    return {name for name, is_there in steps if is_there}, {name for name, _ in steps}


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for part in value:
            yield from _tensors(part)


class WriteTrace(Observer):
    """Tells each line of the user's that changes a tensor of the module, or its gradient."""

    def __init__(self, step: int, name: str, gradient: bool) -> None:
        self._step, self._name, self._gradient = step, name, gradient

    def after_fetch(self, number: int | None) -> None:
        if self.trainer.global_step == self._step:
            self._lines: list[str] = []  # under way, from the outermost
            sys.settrace(self._hear)

    def after_batch(self) -> None:
        sys.settrace(None)

    def _look(self) -> Sketch | None:
        path, _, name = self._name.rpartition(".")
        tensor = getattr(self.trainer.lightning_module.get_submodule(path), name, None)
        tensor = getattr(tensor, "grad", None) if self._gradient else tensor
        return None if tensor is None else Sketch.of(tensor)

    def _hear(self, frame: FrameType, event: str, argument: object) -> Any:
        if not is_users_file(file := frame.f_code.co_filename):
            return None
        now = self._look()
        if self._lines and now and now.differs(self._seen, share=0):
            observe(Written(self._lines[-1]))
        self._seen: Sketch | None = now
        del self._lines[len(self._lines) - (event != "call") :]
        self._lines += [] if event == "return" else [f"{short_path(file)}:{frame.f_lineno}"]
        return self._hear

"""Listen to the loggers' experiments, and to the learning-rate finder."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from numbers import Real
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger, WandbLogger
from lightning.pytorch.utilities import rank_zero_only

from ...common.protocol.channel import tell
from ...common.protocol.messages import MediaLogged
from ...common.storage.media import Entry, Item
from ..compat.finder import after_each_search
from ..compat.wandb_media import overhear, scale_float_images
from . import items


class MediaListener(Callback):
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._trainer, self._is_busy = trainer, False
        listen_to_the_finder()
        for logger in trainer.loggers if trainer.is_global_zero else ():
            if isinstance(logger, WandbLogger):
                scale_float_images()
            if isinstance(logger, WandbLogger | TensorBoardLogger):
                overhear(logger.experiment, "log", partial(self._hear, self._logged))
                for method in items.OF_THE_BOARD:
                    added = partial(self._hear, partial(self._added, method))
                    overhear(logger.experiment, method.__name__, added)

    def _hear(self, entries: Callable[..., Any], stock: Any, /, *args: Any, **kw: Any) -> Any:
        """One of the methods may call another. What it can't take, it will say itself."""
        was_busy, self._is_busy = self._is_busy, True
        try:
            with suppress(Exception):
                for entry in () if was_busy else filter(None, entries(*args, **kw)):
                    tell(MediaLogged(entry))
            return stock(*args, **kw)
        finally:
            self._is_busy = was_busy

    def _logged(self, data: Mapping[str, Any], *_: Any, **__: Any) -> Iterator[Entry | None]:
        step = int(data.get("trainer/global_step", self._trainer.global_step))
        for name, value in data.items():
            if isinstance(value, Mapping):
                inner = {f"{name}.{key}": it for key, it in value.items()}
                yield from self._logged(inner | {"trainer/global_step": step})
            elif not isinstance(value, Real):
                yield items.of_wandb(name, value, step)

    def _added(
        self, method: Callable[..., items.Added], /, *args: Any, **kw: Any
    ) -> Iterator[Entry]:
        name, step, shown = method(*args, **kw)
        yield Entry(
            name=name, step=int(self._trainer.global_step if step is None else step), items=shown
        )


def listen_to_the_finder() -> None:
    after_each_search(_show_search)


@rank_zero_only
def _show_search(rates: list[float], losses: list[float], suggested: float | None) -> None:
    curve = [(float(x), float(y)) for x, y in zip(rates, losses, strict=False) if math.isfinite(y)]
    said = f"It suggests a learning rate of {suggested:.3g}." if suggested else "It suggests none."
    entry = Entry(
        name="Learning-rate finder", items=[Item(text=said)], curve=curve, suggested=suggested
    )
    tell(MediaLogged(entry))

"""For a classifier's report: what it confuses, and its worst mistakes."""

import io
from collections import Counter
from typing import Any, Literal

from lightning.pytorch import Callback, LightningModule, Trainer
from PIL import Image
from torch import Tensor

from ..common.protocol.channel import tell
from ..common.protocol.messages import Mistake, Review
from .class_scores import probabilities
from .task import Task

_SHOWN = 24


class Reviewer(Callback):
    """Applies to a task with `class_names`, whose batches are `(inputs, labels)`."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._stage: Literal["test", "validation"] = "test" if stage == "test" else "validation"
        self._counts: Counter[tuple[int, int]] = Counter()
        self._worst: list[tuple[float, int, int, Tensor]] = []
        self._latest: tuple[Any, Any] = None, None
        self._hook = pl_module.register_forward_hook(self._remember)  # spares a second pass

    def _remember(self, module: object, inputs: tuple[Any, ...], outputs: Any) -> None:
        self._latest = inputs[0] if inputs else None, outputs

    def on_test_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, *_: Any
    ) -> None:
        self._names = Task.in_trainer(trainer).class_names() or []
        if not (self._names and isinstance(batch, list | tuple) and len(batch) == 2):
            return
        inputs, labels = batch
        if not isinstance(inputs, Tensor) or getattr(labels, "shape", None) != (len(inputs),):
            return
        try:
            scores = self._latest[1] if self._latest[0] is inputs else pl_module(inputs)
        except (RuntimeError, TypeError):  # forward() takes something else than the batch's inputs
            return
        if (chances := probabilities(scores, len(self._names))) is None:
            return
        sure, guesses = (part.tolist() for part in chances.max(1))
        for i, label in enumerate(labels.long().tolist()):
            if 0 <= label < len(self._names):
                self._counts[label, guesses[i]] += 1
                if label != guesses[i]:
                    self._worst.append(
                        (sure[i], label, guesses[i], inputs[i].float().cpu().clone())
                    )
        self._worst = sorted(self._worst, key=lambda mistake: -mistake[0])[:_SHOWN]

    on_validation_batch_end = on_test_batch_end  # type: ignore[assignment]

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._hook.remove()
        if self._counts and trainer.is_global_zero:
            worst = [
                Mistake(sure, label, guess, _png(sample))
                for sure, label, guess, sample in self._worst
            ]
            tell(Review(self._stage, self._names, dict(self._counts), worst))


def _png(sample: Tensor) -> bytes | None:
    if sample.ndim != 3 or len(sample) not in (1, 3):
        return None
    pixels = 255 * (sample - sample.min()) / (sample.max() - sample.min() + 1e-9)
    image, file = Image.fromarray(pixels.byte().permute(1, 2, 0).squeeze(2).numpy()), io.BytesIO()
    image.thumbnail((128, 128))
    image.save(file, "PNG")
    return file.getvalue()

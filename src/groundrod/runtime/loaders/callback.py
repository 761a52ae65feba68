"""The callback that prepares each loader of a run, the user's plain ones too."""

from dataclasses import replace
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch.utils.data import DataLoader

from ..compat import loop_events, loop_state
from ..compat.loaders import set_sampler_epoch, with_indices_from
from ..compat.strategies import on_each_loader
from .dealt_sampler import DealtSampler, index_source, needs_dealing, rules_for
from .dealt_stream import DealtStream
from .shard import Shard
from .workers import prepare_workers


class LoaderSetup(Callback, loop_events.LoopListener):
    """`even_training` and `even_validation` say where the ranks need equally many batches."""

    def __init__(self, seed: int, split: bool, even_training: bool, even_validation: bool) -> None:
        self._seed = seed
        self._split = split
        self._even_training, self._even_validation = even_training, even_validation
        self._several_in_a_step = False
        self._drawn_for: dict[DealtSampler, int] = {}  # the epoch, of new training loaders

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._trainer = trainer
        on_each_loader(trainer.strategy, self._prepare)
        loop_events.listen(trainer, self)

    def before_training_loaders(self, count: int) -> None:
        self._several_in_a_step = count > 1

    def _prepare(self, loader: Any) -> object:
        trainer = self._trainer
        rank, ranks, training = trainer.global_rank, trainer.world_size, trainer.training
        even = self._even_training if training else self._even_validation
        if self._split and ranks > 1 and needs_dealing(loader, rank, ranks):
            source = index_source(loader)
            rules = rules_for(source, ranks, even)
            if training and self._several_in_a_step:  # whose batches' sizes may have to match
                rules = replace(rules, regroup=False)
            dealt = DealtSampler(source, rules, rank)
            loader = with_indices_from(loader, dealt)
            if not training:
                self._draw(loader, 1, 0)
            elif loader.num_workers or not dealt.expect(self._seed, trainer.current_epoch):
                # Lightning fetches from it at once. Others wait for what the epoch's hooks change.
                self._draw(loader, 0, len(self._drawn_for))
                self._drawn_for[dealt] = trainer.current_epoch
        elif isinstance(loader, DataLoader):
            if isinstance(loader.dataset, DealtStream) and training:
                loader.dataset.passes = trainer.current_epoch  # which a resumed run has reached
            for part in (loader.sampler, loader.dataset):
                if isinstance(part, Shard | DealtStream) and not training and not even:
                    part.allow_uneven()
        prepare_workers(loader, rank)
        return loader

    def before_epoch(self) -> None:
        for number, loader in enumerate(loop_state.train_loaders(self._trainer)):
            dealt = _dealt(loader)
            if dealt is not None and self._drawn_for.get(dealt) != self._trainer.current_epoch:
                self._draw(loader, 0, number)
        self._drawn_for.clear()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # For the next validation: by its first hook, its loader's workers have started.
        for number, loader in enumerate(loop_state.validation_loaders(trainer)):
            if _dealt(loader) is not None:
                self._draw(loader, 2 + trainer.global_step, number)

    def _draw(self, loader: DataLoader[Any], *identity: int) -> None:
        epoch = self._trainer.current_epoch
        set_sampler_epoch(loader, epoch)
        index_source(loader).draw(self._seed, epoch, *identity)


def _dealt(loader: object) -> DealtSampler | None:
    source = index_source(loader) if isinstance(loader, DataLoader) else None
    return source if isinstance(source, DealtSampler) else None


def only_repeats(loader: object) -> bool:
    """Tell whether all of this rank's rows are copies, because there are fewer than ranks."""
    parts = (_dealt(loader), getattr(loader, "sampler", None))
    return any(isinstance(part, DealtSampler | Shard) and part.only_repeats for part in parts)

"""Differential evolution (Storn and Price, 1997), as current-to-pbest/1/bin."""

from typing import Annotated, Any

import torch
from lightning.pytorch import LightningModule
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from . import logit
from .data import Chunk, generator


class Evolution(LightningModule):
    """Every rank proposes the same trials, scores its share, and makes the same selection."""

    population: Tensor
    fitness: Tensor

    def __init__(
        self,
        coefficients: PositiveInt = 3,
        population: Annotated[int, Field(ge=4)] = 60,
        crossover: Annotated[float, Field(ge=0, le=1)] = 0.9,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.automatic_optimization = False
        self.crossover, self.seed = crossover, seed
        self.low, self.high = logit.bounds(coefficients)
        spread = torch.rand(population, len(self.low), generator=generator(seed, 2))
        self.register_buffer("population", self.low.lerp(self.high, spread.double()).float())
        self.register_buffer("fitness", torch.full((population,), torch.inf))
        self._scores = self.fitness.clone()  # of this generation's trials, as far as known here
        self.best = nn.Parameter(self.population[0].clone())

    def on_train_epoch_start(self) -> None:
        parents = self.population.cpu()
        trials = self._propose(parents, self.fitness.cpu()) if self.current_epoch else parents
        self._trials = trials.to(self.device, copy=True)
        self._scores = self._scores.to(self.fitness)

    def _propose(self, parents: Tensor, fitness: Tensor) -> Tensor:
        random = generator(self.seed, 3, self.current_epoch)
        size, width = parents.shape
        elite = fitness.argsort(stable=True)[: max(2, size // 10)]
        leaders = parents[elite[torch.randint(len(elite), (size,), generator=random)]]
        first, second = torch.rand(size, size, generator=random).topk(2).indices.T
        step = 0.4 + 0.5 * torch.rand(size, 1, generator=random)
        mutants = parents + step * (leaders - parents + parents[first] - parents[second])
        crossed = torch.rand(size, width, generator=random) < self.crossover
        crossed[torch.arange(size), torch.randint(width, (size,), generator=random)] = True
        trials = torch.where(crossed, mutants, parents)
        inside = trials.clamp(self.low.to(trials), self.high.to(trials))
        return torch.where(trials == inside, trials, (parents + inside) / 2)

    @torch.no_grad()
    def training_step(self, batch: Chunk) -> None:
        # Scored in double precision and kept in single, so that the order of a sum, which varies
        # with the number of threads, can't decide a selection. Apple's GPU has only single.
        dtype = torch.float32 if self.device.type == "mps" else torch.float64
        inputs = self._trials[batch["places"]], batch["rivals"], batch["draws"]
        scores = logit.negative_log_likelihood(*(tensor.to(dtype) for tensor in inputs))
        self._scores[batch["places"]] = scores.to(self._scores)
        self.optimizers().step()  # type: ignore[union-attr]

    @torch.no_grad()
    def on_train_epoch_end(self) -> None:
        scores, self._scores = self._all_scores(), torch.full_like(self._scores, torch.inf)
        better = scores <= self.fitness
        self.population[better] = self._trials[better]
        self.fitness[better] = scores[better]
        self.best.copy_(self.population[self.fitness.argmin()])
        truth = logit.true_parameters(self.hparams["coefficients"]).to(self.best)
        metrics = {"best/nll": self.fitness.min(), "best/error": (self.best - truth).abs().max()}
        self.log_dict(metrics, prog_bar=True, reduce_fx="max", sync_dist=True)

    def _all_scores(self) -> Tensor:
        scores: Tensor = self.trainer.strategy.reduce(self._scores.clone(), reduce_op="min")
        return scores

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["scores"] = self._all_scores()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._scores = checkpoint["scores"]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """It changes nothing. Its steps advance `global_step`, without which no best is saved."""
        return torch.optim.SGD([self.best], lr=0)

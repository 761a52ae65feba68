"""Environments as a DataModule: batches only say how many steps or episodes to play."""

import math
import random
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from pydantic import PositiveInt
from torch.utils.data import DataLoader, TensorDataset

from groundrod.runtime import loader

from .envs import Envs

# Three ranges of seeds, so that training, validation and the test never share an episode.
_TEST_SEED, _VALIDATION_SEED, _TRAINING_SEED = 0, 2**28, 2**29
_EPISODES_AT_ONCE = 50


class Environments(LightningDataModule):
    """An epoch is about `eval_every` environment steps, summed over all processes."""

    in_memory = True  # so the plan spends no CPUs on loader workers

    def __init__(
        self,
        env_id: str = "CartPole-v1",
        env_options: dict[str, Any] | None = None,
        num_envs: PositiveInt = 16,
        rollout_steps: PositiveInt = 10,
        total_steps: PositiveInt = 500_000,
        eval_every: PositiveInt = 10_000,
        eval_episodes: PositiveInt = 20,
        eval_max_steps: PositiveInt | None = None,
        test_episodes: PositiveInt = 100,
        eval_batch_size: PositiveInt = _EPISODES_AT_ONCE,
    ) -> None:
        super().__init__()
        self.env_id = env_id
        self.env_options = env_options or {}
        self.num_envs = num_envs
        self.rollout_steps = rollout_steps
        self.total_steps = total_steps
        self.eval_every = eval_every
        self.eval_episodes = eval_episodes
        self.eval_max_steps = eval_max_steps
        self.test_episodes = test_episodes
        self.eval_batch_size = eval_batch_size
        self._envs: Envs | None = None

    def make(self, seeds: list[int], render: bool = False) -> Envs:
        envs = Envs(self.env_id, len(seeds), self.env_options, render)
        envs.reset(seeds)
        return envs

    def training_envs(self) -> Envs:
        if self._envs is None:
            # Drawn once training has begun, when each process has its own random stream.
            self._envs = self.make(random.sample(range(_TRAINING_SEED, 2**30), self.num_envs))
        return self._envs

    def train_dataloader(self) -> DataLoader[Any]:
        epochs = math.ceil(self.total_steps / self.eval_every)
        turns = math.ceil(self.total_steps / epochs / (self.num_envs * self.rollout_steps))
        # A place for each step of a rollout, so that perf/samples_per_s counts environment steps.
        places = torch.empty(turns, self.num_envs * self.rollout_steps, 0)
        return loader(TensorDataset(places), batch_size=None)

    def val_dataloader(self) -> DataLoader[Any]:
        return self._episodes(_VALIDATION_SEED, self.eval_episodes, self.eval_batch_size)

    def test_dataloader(self) -> DataLoader[Any]:
        return self._episodes(_TEST_SEED, self.test_episodes, _EPISODES_AT_ONCE)

    def _episodes(self, first_seed: int, count: int, batch_size: int) -> DataLoader[Any]:
        """Each batch holds the seeds of episodes to be played side by side."""
        return loader(TensorDataset(first_seed + torch.arange(count)), batch_size=batch_size)

    def teardown(self, stage: str) -> None:
        if self._envs:
            self._envs.close()
            self._envs = None

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("fit")

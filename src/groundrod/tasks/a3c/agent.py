"""The update, and the bookkeeping around it."""

import time
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.loggers import WandbLogger
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor
from torchmetrics import CatMetric

from . import film
from .data import Environments
from .envs import Envs
from .network import ActorCritic, Moments
from .rollout import advantages, collect, play

Fraction = Annotated[float, Field(ge=0, le=1)]


class A3C(LightningModule):
    """Observations, rewards and advantages are rescaled as they come, so defaults carry over."""

    def __init__(
        self,
        env_id: str,
        env_options: dict[str, Any] | None = None,
        hidden: PositiveInt = 64,
        lstm: bool = False,
        optimizer: Literal["adam", "rmsprop"] = "adam",
        lr: NonNegativeFloat = 2e-3,
        gamma: Fraction = 0.99,
        gae_lambda: Fraction = 0.95,
        entropy_weight: NonNegativeFloat = 0.01,
        value_weight: NonNegativeFloat = 1.0,
        clip_rewards: bool = False,
        greedy: bool = True,
        target_return: float | None = None,
        critic_lr: NonNegativeFloat | None = None,
        relu_critic: bool = False,
        betas: tuple[Fraction, Fraction] = (0.9, 0.999),
        centre_advantages: bool = False,
        crops: dict[str, tuple[Fraction, Fraction]] | None = None,
        image_norm: bool = False,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.settings: Any = self.hparams
        crop = (crops or {}).get(env_id, (0, 1))
        with closing(Envs(env_id, 1, env_options or {})) as probe:  # only to read its spaces
            self.network = ActorCritic(probe, hidden, lstm, relu_critic, crop, image_norm)
        self.return_scale = Moments(horizon=2000)
        self.advantage_scale = Moments(horizon=100)
        self.env_steps = 0  # of all processes, up to the last evaluation
        self._own_steps = 0  # of this process, since then
        self.returns = CatMetric()  # so that the workers can share the episodes of an evaluation

    @property
    def data(self) -> Environments:
        data: Environments = self.trainer.datamodule  # type: ignore[attr-defined]
        return data

    def on_train_start(self) -> None:
        self._memory = self.network.blank_memory(self.data.num_envs)
        self._discounted = torch.zeros(self.data.num_envs, device=self.device)
        self._started = time.monotonic()

    def training_step(self, batch: Any) -> Tensor:
        settings, envs = self.settings, self.data.training_envs()
        rollout = collect(self.network, envs, self._memory, self.data.rollout_steps)
        self._memory = rollout.last_memory
        self._own_steps += rollout.rewards.numel()
        self.network.seen.update(rollout.observations)
        rewards = self._scale_rewards(rollout.rewards, rollout.ended)

        features, _ = self.network(rollout.observations, rollout.first_memory, rollout.ended)
        policy, values = self.network.policy(features), self.network.value(features)
        advantage = advantages(
            rollout, rewards, values.detach(), settings.gamma, settings.gae_lambda
        )
        returns = values.detach() + advantage
        if settings.centre_advantages:  # or a critic that lags makes every action look good, or bad
            advantage = advantage - advantage.mean()
        self.advantage_scale.update(advantage)

        weights = self.advantage_scale.rescale(advantage)
        policy_loss = -(policy.log_prob(rollout.actions) * weights).mean()
        value_loss = (returns - values).square().mean()
        entropy = policy.entropy().mean()

        if envs.finished:
            del envs.finished[:-20]
            self.log("train/return", sum(envs.finished) / len(envs.finished), prog_bar=True)
        self.log_dict({"train/value_loss": value_loss, "train/entropy": entropy})
        loss: Tensor = policy_loss + settings.value_weight * value_loss
        return loss - float(settings.entropy_weight) * entropy

    def _scale_rewards(self, rewards: Tensor, ended: Tensor) -> Tensor:
        """So that the discounted return is about 1, whatever the environment pays."""
        if self.settings.clip_rewards:
            rewards = rewards.clamp(-1, 1)
        running = []
        for reward, end in zip(rewards, ended, strict=True):
            running.append(self.settings.gamma * self._discounted + reward)
            self._discounted = running[-1] * ~end
        self.return_scale.update(torch.stack(running))
        return self.return_scale.rescale(rewards)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        settings, groups = self.settings, [{"params": list(self.parameters())}]
        if settings.critic_lr is not None:
            critic = self.network.critic_parameters()
            its_own = set(critic)
            rest = [weight for weight in self.parameters() if weight not in its_own]
            groups = [{"params": rest}, {"params": critic, "lr": settings.critic_lr}]
        if settings.optimizer == "rmsprop":
            return torch.optim.RMSprop(groups, settings.lr, eps=1e-5)
        first, second = map(float, settings.betas)
        return torch.optim.Adam(groups, settings.lr, (first, second), eps=1e-5)

    def validation_step(self, batch: list[Tensor]) -> None:
        self._play(batch[0], self.data.eval_max_steps)

    def test_step(self, batch: list[Tensor]) -> None:
        self._play(batch[0], None)

    def _play(self, seeds: Tensor, max_steps: int | None) -> None:
        with closing(self.data.make(seeds.tolist())) as envs:
            returns = play(self.network, envs, self.settings.greedy, max_steps)
        self.returns.update(torch.tensor(returns, device=self.device))

    def on_validation_epoch_end(self) -> None:
        mean = self._log_episodes()
        if self.trainer.sanity_checking or self.trainer.state.fn != "fit":
            return
        self._count_steps()
        self.log("train/seconds", time.monotonic() - self._started, sync_dist=True)
        if self.settings.target_return is not None and mean >= self.settings.target_return:
            self.trainer.should_stop = True

    def on_train_epoch_end(self) -> None:
        self._count_steps()
        if self.env_steps >= self.data.total_steps:
            self.trainer.should_stop = True

    def on_test_epoch_end(self) -> None:
        self._log_episodes()
        path = Path(self.trainer.default_root_dir, "episode.gif")
        weights = Path(self.trainer.ckpt_path or path)
        up_to_date = path.exists() and path.stat().st_mtime >= weights.stat().st_mtime
        if up_to_date or not self.trainer.is_global_zero:
            return
        if reason := film.record(self.network, self.data, self.settings.greedy, path):
            print(f"No episode.gif: {reason}")
        elif isinstance(self.logger, WandbLogger):
            self.logger.log_video("eval/episode", [str(path)], format=["gif"])

    def _total(self, own: Tensor) -> Tensor:
        total: Tensor = self.trainer.strategy.reduce(own.to(self.device), reduce_op="sum")
        return total

    def _count_steps(self) -> None:
        self.env_steps += int(self._total(torch.tensor(self._own_steps)))
        self._own_steps = 0
        self.log("env_steps", float(self.env_steps), prog_bar=True, reduce_fx="max", sync_dist=True)

    def _log_episodes(self) -> float:
        returns = self.returns.compute().reshape(-1)
        self.returns.reset()
        self.log("eval/return", returns.mean(), prog_bar=True, sync_dist=True)
        self.log("eval/return_std", returns.std(correction=0), sync_dist=True)
        self.log("eval/episodes", float(len(returns)), sync_dist=True)
        return float(returns.mean())

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["env_steps"] = self.env_steps + int(self._total(torch.tensor(self._own_steps)))

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.env_steps = checkpoint["env_steps"]

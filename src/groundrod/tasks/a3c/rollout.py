"""Acting: collect a rollout to learn from, or play whole episodes."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .envs import Array, Envs
from .network import ActorCritic

MAX_EPISODE_STEPS = 27_000  # Atari's usual limit. A policy can loop for ever where there is none.


class Rollout(NamedTuple):
    """Tensors are `[steps, envs, ...]` unless noted."""

    observations: Tensor
    actions: Tensor
    rewards: Tensor
    ended: Tensor  # by termination or truncation
    cut_values: Tensor  # the value of the last observation where truncated, else 0
    last_values: Tensor  # [envs]: of the observations that follow the rollout
    first_memory: Tensor  # [envs, ...]
    last_memory: Tensor


@torch.no_grad()
def collect(network: ActorCritic, envs: Envs, memory: Tensor, steps: int) -> Rollout:
    first_memory, device = memory, memory.device
    observations, actions, rewards, ended = [], [], [], []
    cut_values = torch.zeros(steps, envs.count, device=device)
    for t in range(steps):
        observations.append(_tensor(envs.observations, device))
        features, memory = network(observations[-1][None], memory)
        actions.append(network.policy(features[0]).sample())
        step = envs.step(actions[-1].cpu().numpy())
        rewards.append(step.rewards)
        ended.append(step.terminated | step.truncated)
        if step.final is not None:
            cut = _tensor(step.truncated, device)
            features, _ = network(_tensor(step.final, device)[None], memory[cut])
            cut_values[t, cut] = network.value(features[0])
        if network.lstm:
            memory = memory * ~_tensor(ended[-1], device)[:, None]
    features, _ = network(_tensor(envs.observations, device)[None], memory)
    return Rollout(
        torch.stack(observations),
        torch.stack(actions),
        _tensor(np.array(rewards, np.float32), device),
        _tensor(np.array(ended), device),
        cut_values,
        network.value(features[0]),
        first_memory,
        memory,
    )


def advantages(
    rollout: Rollout, rewards: Tensor, values: Tensor, gamma: float, gae_lambda: float
) -> Tensor:
    """GAE (Schulman et al., 2016). Plus `values`, the returns: n-step if `gae_lambda` is 1."""
    following = torch.cat([values[1:], rollout.last_values[None]])
    following = torch.where(rollout.ended, rollout.cut_values, following)
    result = rewards + gamma * following - values
    decay = gamma * gae_lambda * ~rollout.ended
    for t in reversed(range(len(result) - 1)):
        result[t] += decay[t] * result[t + 1]
    return result


@torch.no_grad()
def play(
    network: ActorCritic,
    envs: Envs,
    greedy: bool,
    max_steps: int | None = None,
    watch: Callable[[Array], None] | None = None,
) -> list[float]:
    """The unclipped return of one episode in each environment. `watch` sees each step's actions."""
    memory = network.blank_memory(envs.count)
    returns, playing = np.zeros(envs.count), np.ones(envs.count, bool)
    for _ in range(max_steps or MAX_EPISODE_STEPS):
        features, memory = network(_tensor(envs.observations, memory.device)[None], memory)
        policy = network.policy(features[0])
        actions = (policy.mode if greedy else policy.sample()).cpu().numpy()
        if watch:
            watch(actions)
        step = envs.step(actions)
        returns += step.rewards * playing
        playing &= ~(step.terminated | step.truncated)
        if not playing.any():
            break
    return list(returns.tolist())


def _tensor(array: Array, device: torch.device) -> Tensor:
    dtype = torch.float32 if array.dtype == np.float64 else None  # MPS has no float64
    return torch.as_tensor(array, dtype=dtype, device=device)

"""The actor-critic network."""

import math

import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent, Normal

from groundrod.runtime import Refusal

from .envs import Envs


class Moments(nn.Module):
    """A running mean and mean square: exact at first, then over the last `horizon` updates."""

    mean: Tensor
    square: Tensor
    updates: Tensor

    def __init__(self, horizon: int, shape: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.horizon = horizon
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("square", torch.ones(shape))
        self.register_buffer("updates", torch.zeros(()))

    def update(self, values: Tensor) -> None:
        values = values.reshape(-1, *self.mean.shape).to(self.mean.dtype)
        weight = 1 / self.updates.add_(1).clamp(max=self.horizon)
        self.mean.lerp_(values.mean(0), weight)
        self.square.lerp_(values.square().mean(0), weight)

    def rescale(self, values: Tensor) -> Tensor:
        return (values / (self.square.sqrt() + 1e-6)).clamp(-10, 10)


class ActorCritic(nn.Module):
    def __init__(
        self,
        envs: Envs,
        hidden: int,
        lstm: bool,
        relu_critic: bool = False,
        crop: tuple[float, float] = (0, 1),
        norm: bool = False,
    ) -> None:
        super().__init__()
        shape = envs.observation_shape
        self.is_image = envs.is_image
        self.channels_first = len(shape) == 3 and shape[0] < shape[2]
        self.seen = Moments(horizon=2000, shape=shape)
        discrete = isinstance(envs.actions, Discrete)
        self.bounded = isinstance(envs.actions, Box) and envs.actions.is_bounded()
        self.hidden = hidden
        height = shape[self.channels_first] if self.is_image else 1
        self.rows = slice(*(round(share * height) for share in crop))
        if self.rows.start >= self.rows.stop:
            raise Refusal(f"model.crops: {list(crop)} leaves nothing of the shape {shape}.")
        self.torso: nn.Module
        if self.is_image:
            self.torso = _convolutions(self._prepare(torch.zeros(1, *shape)), hidden, norm)
        elif discrete or lstm:
            self.torso = _perceptron(math.prod(shape), hidden)
        else:  # as in the paper, the critic of continuous actions has layers of its own
            kinds = nn.Tanh, nn.ReLU if relu_critic else nn.Tanh
            self.torso = _SideBySide(_perceptron(math.prod(shape), hidden, it) for it in kinds)
        self.lstm = nn.LSTMCell(hidden, hidden) if lstm else None
        outputs = int(getattr(envs.actions, "n", math.prod(envs.actions.shape or ())))
        self.actor = nn.Linear(hidden, outputs)
        self.critic = nn.Linear(hidden, 1)
        self.log_std = None if discrete else nn.Parameter(torch.full((outputs,), -0.5))
        for layer in self.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d) and layer.bias is not None:
                gain = 0.01 if layer is self.actor else 1 if layer is self.critic else math.sqrt(2)
                nn.init.orthogonal_(layer.weight, gain)
                nn.init.zeros_(layer.bias)
        self.to(memory_format=torch.channels_last)

    def critic_parameters(self) -> list[nn.Parameter]:
        """Those that the policy doesn't use."""
        own = self.torso[1].parameters() if isinstance(self.torso, _SideBySide) else ()
        return [*own, *self.critic.parameters()]

    def blank_memory(self, count: int) -> Tensor:
        """The LSTM's hidden and cell state side by side; without an LSTM, empty."""
        return self.critic.weight.new_zeros(count, 2 * self.lstm.hidden_size if self.lstm else 0)

    def forward(
        self, observations: Tensor, memory: Tensor, ended: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Features for `[steps, envs, ...]` observations, and the memory after them.

        Where `ended[t]` is true an episode ended with step t, and the memory is wiped.
        """
        features: Tensor = self.torso(self._prepare(observations.flatten(0, 1)))
        features = features.unflatten(0, observations.shape[:2])
        if self.lstm is None:
            return features, memory
        outputs = []
        for t, step in enumerate(features):
            hidden, cell = self.lstm(step, memory.chunk(2, dim=1))
            outputs.append(step + hidden)
            memory = torch.cat([hidden, cell], dim=1)
            if ended is not None:
                memory = memory * ~ended[t, :, None]
        return torch.stack(outputs), memory

    def policy(self, features: Tensor) -> Distribution:
        outputs = self.actor(features[..., : self.hidden]).float()
        if self.log_std is None:
            return Categorical(logits=outputs, validate_args=False)
        # A mean beyond the bounds would always be clipped, and so never learn its way back.
        normal = Normal(
            outputs.tanh() if self.bounded else outputs, self.log_std.exp(), validate_args=False
        )
        return Independent(normal, 1, validate_args=False)

    def value(self, features: Tensor) -> Tensor:
        values: Tensor = self.critic(features[..., -self.hidden :])
        return values.squeeze(-1).float()

    def _prepare(self, observations: Tensor) -> Tensor:
        mean, square = self.seen.mean[None], self.seen.square[None]
        if self.is_image:
            observations, mean, square = map(self._pictures, (observations, mean, square))
        variance = (square - mean.square()).clamp(min=0)
        if self.is_image:  # one scale for all pixels, or those that rarely change would shout
            variance = variance.mean()
        scaled = observations.to(mean.dtype, copy=True).sub_(mean)
        scaled.mul_((variance + 1e-6).rsqrt()).clamp_(-10, 10)
        return scaled if self.is_image else scaled.reshape(len(scaled), -1)

    def _pictures(self, batch: Tensor) -> Tensor:
        """As `[count, channels, rows, columns]`, with only the rows that the network sees."""
        if batch.ndim == 3:
            batch = batch.unsqueeze(1)
        elif not self.channels_first:
            batch = batch.permute(0, 3, 1, 2)
        return batch[:, :, self.rows]


class _SideBySide(nn.ModuleList):
    def forward(self, inputs: Tensor) -> Tensor:
        return torch.cat([part(inputs) for part in self], dim=-1)


def _perceptron(inputs: int, hidden: int, kind: type[nn.Module] = nn.Tanh) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), kind(), nn.Linear(hidden, hidden), kind())


def _convolutions(example: Tensor, hidden: int, norm: bool) -> nn.Sequential:
    """Halve the image until it is at most 6 pixels wide."""
    layers = nn.Sequential()
    while not layers or max(example.shape[2:]) > 6:
        layer = nn.Conv2d(example.shape[1], 32 if layers else 16, 3, stride=2, padding=1)
        example = layer(example)
        layers.extend([layer, nn.ReLU(inplace=True)])
    last = [nn.LayerNorm(hidden)] if norm else []
    layers.extend([nn.Flatten(), nn.Linear(example.numel(), hidden), *last, nn.ReLU(inplace=True)])
    return layers

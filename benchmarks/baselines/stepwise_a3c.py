"""The usual A3C, with one Pong per process and an LSTM stepped frame by frame: `PROCESSES`."""

import json
import sys
import time

import ale_py
import gymnasium as gym
import torch
from torch import Tensor, nn

SECONDS, ROLLOUT, GAMMA = 12, 20, 0.99


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        layers = [(nn.Conv2d(inputs, 32, 3, 2, 1), nn.ELU()) for inputs in (1, 32, 32, 32)]
        self.torso = nn.Sequential(*(part for pair in layers for part in pair), nn.Flatten())
        self.lstm = nn.LSTMCell(32 * 3 * 3, 256)
        self.actor, self.critic = nn.Linear(256, 6), nn.Linear(256, 1)

    def forward(self, frame: Tensor, memory: tuple[Tensor, Tensor] | None) -> tuple:
        memory = self.lstm(self.torso(frame[None, None]), memory)
        return self.actor(memory[0])[0], self.critic(memory[0])[0, 0], memory


def work(shared: Network, rates: "torch.multiprocessing.Queue") -> None:
    gym.register_envs(ale_py)
    env = gym.make("ALE/Pong-v5", frameskip=1, repeat_action_probability=0)
    env = gym.wrappers.AtariPreprocessing(env, screen_size=42, scale_obs=True)
    own, optimizer = Network(), torch.optim.Adam(shared.parameters(), 1e-4)
    frame, memory, steps, began = env.reset()[0], None, 0, time.perf_counter()
    while time.perf_counter() - began < SECONDS:
        own.load_state_dict(shared.state_dict())
        history, over = [], False
        while len(history) < ROLLOUT and not over:
            logits, value, memory = own(torch.from_numpy(frame), memory)
            logs = logits.log_softmax(0)
            action = int(logs.exp().multinomial(1))
            frame, reward, ended, cut, _ = env.step(action)
            history.append((logs[action], -(logs.exp() * logs).sum(), value, float(reward)))
            over = ended or cut
        target = 0.0 if over else own(torch.from_numpy(frame), memory)[1].item()
        loss = torch.zeros(())
        for chosen, entropy, value, reward in reversed(history):
            target = reward + GAMMA * target
            advantage = target - value
            loss = loss - chosen * advantage.detach() - 0.01 * entropy + 0.25 * advantage.square()
        own.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(own.parameters(), 50)
        for theirs, ours in zip(shared.parameters(), own.parameters(), strict=True):
            theirs.grad = ours.grad
        optimizer.step()
        steps += len(history)
        frame, memory = (
            (env.reset()[0], None) if over else (frame, tuple(m.detach() for m in memory))
        )
    rates.put(steps / (time.perf_counter() - began))


if __name__ == "__main__":
    torch.set_num_threads(1)
    context, model = torch.multiprocessing.get_context("fork"), Network().share_memory()
    rates, processes = context.Queue(), range(int(sys.argv[1]))
    for _ in processes:
        context.Process(target=work, args=(model, rates)).start()
    size = sum(weight.numel() for weight in model.parameters())
    print(json.dumps({"rate": sum(rates.get() for _ in processes), "parameters": size}))

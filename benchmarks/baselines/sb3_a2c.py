"""Stable-Baselines3's A2C: `pong`, or `cartpole SEED ENVIRONMENTS`."""

import json
import sys
import time

import ale_py
import gymnasium as gym
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecFrameStack


def timed(agent: A2C, steps: int) -> float:
    began = time.perf_counter()
    agent.learn(steps, reset_num_timesteps=False)
    return time.perf_counter() - began


def pong() -> dict[str, float]:
    gym.register_envs(ale_py)
    options = {"frameskip": 1, "repeat_action_probability": 0}
    envs = VecFrameStack(make_atari_env("ALE/Pong-v5", 16, env_kwargs=options), 4)
    agent = A2C("CnnPolicy", envs, ent_coef=0.01, vf_coef=0.25, device="cpu")
    timed(agent, 160)
    size = sum(weight.numel() for weight in agent.policy.parameters())
    return {"rate": 4800 / timed(agent, 4800), "parameters": size}


def cartpole(seed: str, count: str) -> dict[str, float]:
    """Stops as a3c_cartpole does. The time leaves out the evaluations, which ours includes."""
    agent = A2C(
        "MlpPolicy",
        make_vec_env("CartPole-v1", int(count), int(seed)),
        seed=int(seed),
        device="cpu",
    )
    judge, seconds = make_vec_env("CartPole-v1", 20, 1000), 0.0
    while agent.num_timesteps < 300_000:
        seconds += timed(agent, 5000)
        if evaluate_policy(agent, judge, 20)[0] >= 500:
            break
    return {"training": seconds, "return": float(evaluate_policy(agent, judge, 100)[0])}


if __name__ == "__main__":
    print(json.dumps({"pong": pong, "cartpole": cartpole}[sys.argv[1]](*sys.argv[2:])))

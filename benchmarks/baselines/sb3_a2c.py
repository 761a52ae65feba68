"""Stable-Baselines3's A2C: `pong`, `cartpole SEED ENVIRONMENTS` or `continuous ID SEED SECONDS`."""

import json
import sys
import time

import ale_py
import gymnasium as gym
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize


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


def continuous(env_id: str, seed: str, seconds: str) -> dict[str, float]:
    """With eight environments, and with observations and rewards rescaled, as ours are."""
    envs = VecNormalize(make_vec_env(env_id, 8, int(seed)))
    agent, spent = A2C("MlpPolicy", envs, seed=int(seed), device="cpu"), 0.0
    judge = VecNormalize(make_vec_env(env_id, 20, 1000), training=False, norm_reward=False)
    judge.obs_rms = envs.obs_rms
    untrained = float(evaluate_policy(agent, judge, 20)[0])
    while spent < float(seconds):
        spent += timed(agent, 2000)
    trained = float(evaluate_policy(agent, judge, 20)[0])
    return {"untrained": untrained, "sb3": trained, "sb3_steps": agent.num_timesteps}


if __name__ == "__main__":
    tasks = {"pong": pong, "cartpole": cartpole, "continuous": continuous}
    print(json.dumps(tasks[sys.argv[1]](*sys.argv[2:])))

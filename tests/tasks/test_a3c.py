import csv
import json
import os
from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiBinary
from lightning.pytorch import Trainer, seed_everything
from PIL import Image

from groundrod.runtime import Refusal
from groundrod.tasks.a3c import A3C, Environments, rollout
from groundrod.tasks.a3c.envs import Envs
from groundrod.tasks.a3c.network import ActorCritic

from harness import finish, start, train

pytestmark = pytest.mark.filterwarnings("ignore")


class Cue(gym.Env):
    """Shows -1 or 1, and pays for answering the same. With `delay`, it must be remembered."""

    def __init__(self, continuous=False, delay=0, image=False, actions=None):
        self.delay, shape = delay, (12, 12, 3) if image else (1,)
        self.observation_space = Box(-1, 1, shape)
        self.action_space = actions or (Box(-2, 2, (1,)) if continuous else Discrete(2))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.age = self.np_random.choice([-1, 1]), 0
        return np.full(self.observation_space.shape, self.cue, np.float32), {}

    def step(self, action):
        answer = 2 * action - 1 if isinstance(self.action_space, Discrete) else action[0]
        self.age += 1
        over = self.age > self.delay
        blank = np.zeros(self.observation_space.shape, np.float32)
        return blank, over * (1 - abs(answer - self.cue)), over, False, {}


gym.register("Cue-v0", Cue)


def test_advantages_against_worked_values():
    # Three environments: one goes on, one terminates after step 1, one is truncated there.
    ended = torch.tensor([[0, 0, 0], [0, 1, 1], [0, 0, 0]]).bool()
    cut = torch.tensor([[0, 0, 0], [0, 0, 10.0], [0, 0, 0]])
    rewards, values = (torch.tensor(x).repeat(3, 1).T for x in ([1.0, 2, 3], [2.0, 4, 6]))
    steps = rollout.Rollout(None, None, rewards, ended, cut, torch.full((3,), 8.0), None, None)
    returns = values + rollout.advantages(steps, rewards, values, gamma=0.5, gae_lambda=1)
    assert returns.T.tolist() == [[3.75, 5.5, 7], [2, 2, 7], [4.5, 7, 7]]
    gae = rollout.advantages(steps, rewards, values, gamma=0.5, gae_lambda=0.5)
    assert gae.T.tolist() == [[1.3125, 1.25, 1], [0.5, -2, 1], [1.75, 3, 1]]


@pytest.mark.parametrize("truncated", [False, True])
def test_no_step_is_spent_on_a_reset_and_only_truncation_bootstraps(truncated):
    options = {"delay": 9, "max_episode_steps": 2} if truncated else {"delay": 1}
    with closing(Envs("Cue-v0", 2, options)) as envs:
        envs.reset([0, 1])
        network = ActorCritic(envs, 8, lstm=False)
        torch.nn.init.constant_(network.critic.bias, 5)
        steps = rollout.collect(network, envs, network.blank_memory(2), steps=4)
    assert steps.observations[:, 0, 0].abs().tolist() == [1, 0, 1, 0]
    assert steps.ended[:, 0].tolist() == [False, True, False, True]
    assert steps.cut_values[:, 0].tolist() == [0, 5 * truncated] * 2


def test_memory_is_wiped_at_an_episodes_end_and_carried_between_rollouts():
    with closing(Envs("Cue-v0", 2, {"delay": 2})) as envs:
        envs.reset([0, 1])
        network = ActorCritic(envs, 8, lstm=True)
        first = rollout.collect(network, envs, network.blank_memory(2), steps=2)
        second = rollout.collect(network, envs, first.last_memory, steps=3)
    features, memory = network(second.observations, second.first_memory, second.ended)
    torch.testing.assert_close(memory, second.last_memory)
    fresh, _ = network(second.observations[1:], network.blank_memory(2))
    torch.testing.assert_close(features[1:], fresh)
    forgetful, _ = network(second.observations[:1], network.blank_memory(2))
    assert not torch.allclose(features[0], forgetful[0])


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ({}, {"optimizer": "rmsprop"}),
        ({"continuous": True}, {}),
        ({"continuous": True}, {"critic_lr": 6e-3, "relu_critic": True, "centre_advantages": True}),
        ({"image": True}, {}),
        ({"image": True}, {"image_norm": True}),
        ({"delay": 2}, {"lstm": True, "lr": 0.01}),
    ],
)
@pytest.mark.in_fork  # only: template
@pytest.mark.thorough_except("options[0135]-*")  # only: template
def test_learns_a_tiny_environment(options, settings):
    seed_everything(0)
    env_id = f"{__name__}:Cue-v0"
    model = A3C(env_id, options, hidden=16, target_return=0.9, **settings)
    data = Environments(env_id, options, rollout_steps=4, total_steps=30_000, eval_every=1500)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = Trainer(accelerator="cpu", max_epochs=-1, gradient_clip_val=0.5, **quiet)
    trainer.fit(model, data)
    assert trainer.test(model, data, verbose=False)[0]["eval/return"] > 0.85


@pytest.mark.parametrize(
    ("env_id", "options", "expected"),
    [
        ("CartPol-v1", {}, "try: CartPole-v1"),
        ("nowhere:Env-v0", {}, "can't import nowhere"),
        ("PongDeterministic-v4", {}, "ALE/Pong-v5|EXTRA=atari"),
        ("Cue-v0", {"actions": MultiBinary(2)}, "needs Discrete or Box"),
    ],
)
def test_what_cannot_run_is_refused_with_what_would(env_id, options, expected):
    with pytest.raises(Refusal, match=expected):
        A3C(env_id, options)


@pytest.mark.parametrize(("game", "seen"), [("Cue-v0", range(3, 9)), ("Other-v0", range(12))])
def test_network_sees_only_the_crop_of_its_own_game(game, seen):
    network = A3C("Cue-v0", {"image": True}, crops={game: (0.25, 0.75)}).network
    pictures = torch.zeros(13, 1, 12, 12, 3)
    pictures[range(12), 0, range(12)] = 1  # one row in each, and none in the last
    *marked, blank = network(pictures, network.blank_memory(1))[0]
    assert [row for row in range(12) if not torch.allclose(marked[row], blank)] == list(seen)


def test_empty_crop_is_refused():
    with pytest.raises(Refusal, match=r"crops: .* leaves nothing"):
        A3C("Cue-v0", {"image": True}, crops={"Cue-v0": (0.9, 0.1)})


@pytest.mark.in_fork  # only: template
def test_critic_has_its_own_rate_and_the_policy_none_of_its_weights():
    model = A3C("Cue-v0", {"continuous": True}, lr=0.1, critic_lr=0.3, betas=(0, 0.9))
    actor, critic = model.configure_optimizers().param_groups
    assert (actor["lr"], critic["lr"], critic["betas"]) == (0.1, 0.3, (0, 0.9))
    features, _ = model.network(torch.ones(1, 1, 1), model.network.blank_memory(1))
    model.network.policy(features).log_prob(torch.ones(1)).sum().backward()
    assert all(weight.grad.any() for weight in actor["params"])
    assert not any(weight.grad is not None and weight.grad.any() for weight in critic["params"])


def test_missing_mujoco_is_refused_with_the_way_to_install_it(monkeypatch):
    monkeypatch.setattr(f"{Envs.__module__}.find_spec", lambda name: None)
    with pytest.raises(Refusal, match="EXTRA=mujoco"):
        A3C("Hopper-v5")


def test_atari_scores_are_not_clipped():
    pytest.importorskip("ale_py")
    with closing(Envs("ALE/SpaceInvaders-v5", 1, {})) as envs:
        envs.reset([0])
        assert max(envs.step(np.array([1])).rewards[0] for _ in range(200)) > 1


@pytest.mark.warm  # only: template
def test_cartpole_learns_on_two_workers_then_goes_on_as_a2c():
    run = train("a3c_cartpole", "trainer.devices=2", "model.target_return=200")
    steps = run.metrics["env_steps"]
    assert steps > 1.5 * 160 * json.loads((run.folder / "summary.json").read_bytes())["global_step"]
    assert run.metrics["eval/return"] > 150
    with Image.open(run.folder / "episode.gif") as episode:
        assert episode.n_frames > 20
    assert list(run.folder.glob("wandb/*/files/media/videos/eval/*.gif"))
    assert "data:image/gif" in (run.folder / "report.html").read_text(encoding="utf-8")
    more = ["model.target_return=null", f"data.total_steps={steps + 5000:.0f}"]
    os.utime(run.folder / "episode.gif", (0, 0))  # older than the weights, whichever stay best
    run = finish(start("resume", "trainer.strategy=ddp", *more))
    assert (run.folder / "episode.gif").stat().st_mtime > 0
    assert steps < run.metrics["env_steps"] <= steps + 16_000


@pytest.mark.warm  # only: template
def test_two_workers_share_an_evaluation_and_play_each_episode_once():
    episodes = "data.eval_episodes=7", "data.eval_batch_size=2", "data.test_episodes=1"
    run = train("a3c_cartpole", "trainer.devices=2", "data.total_steps=2000", *episodes)
    with (run.folder / "metrics.csv").open() as file:
        logged = [it for it in csv.DictReader(file) if it["train/seconds"]][-1]
    model = A3C.load_from_checkpoint(run.folder / "checkpoints/last.ckpt", map_location="cpu")
    data = Environments(eval_episodes=7)
    with closing(data.make(next(iter(data.val_dataloader()))[0].tolist())) as envs:
        returns = rollout.play(model.network, envs, greedy=True)
    found = [float(logged[f"eval/{it}"]) for it in ("episodes", "return", "return_std")]
    assert found == pytest.approx([7, np.mean(returns), np.std(returns)], abs=1e-3)
    assert "all of validation" not in run.output

"""A vector of Gymnasium environments, in the one form that the agent needs."""

import re
import warnings
from contextlib import suppress
from difflib import get_close_matches
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from numpy.typing import NDArray

from groundrod.runtime import Refusal

Array = NDArray[Any]
# The paper's preprocessing is ale-py's default, but for the size. Scores must stay unclipped.
ATARI = {"img_height": 42, "img_width": 42, "reward_clipping": False, "num_threads": 1}
_OLD_ATARI_ID = re.compile(r"(\w+?)(Deterministic|NoFrameskip|-ram\w*)?-v[04]")


class Step(NamedTuple):
    rewards: Array
    terminated: Array
    truncated: Array
    final: Array | None  # the last observations of the episodes that were cut short


class Envs:
    """An environment that ends is reset within the same step, so no step is spent on a reset."""

    def __init__(self, env_id: str, count: int, options: dict[str, Any], render: bool = False):
        spec = find(env_id)
        self.is_atari = "ale_py" in str(spec.entry_point)
        try:
            self.vector = (_atari if self.is_atari else _ordinary)(spec, count, options, render)
        except (gym.error.Error, ImportError, TypeError) as error:
            raise Refusal(f"can't make {env_id}: {error}") from None
        self.observation_shape = self.vector.single_observation_space.shape or ()
        self.is_image = _is_image(self.vector.single_observation_space)
        actions = self.vector.single_action_space
        if not isinstance(actions, Discrete | Box):
            self.close()
            raise Refusal(
                f"{env_id} has the action space {actions}, but A3C needs Discrete or Box.",
                "a gymnasium.ActionWrapper that offers one of those",
            )
        self.actions = actions
        self.count = count
        self.finished: list[float] = []  # returns of the episodes that ended, unclipped
        self._returns = np.zeros(count)

    def reset(self, seeds: list[int]) -> None:
        seed: Any = np.array(seeds) if self.is_atari else seeds
        self.observations: Array = self.vector.reset(seed=seed)[0]

    def step(self, actions: Array) -> Step:
        """Discrete actions count from 0; continuous ones run from -1 to 1 where bounded."""
        space = self.actions
        if isinstance(space, Discrete):
            actions = actions + space.start
        else:
            actions = actions.reshape(-1, *space.shape)
            if space.is_bounded():
                actions = space.low + (actions + 1) / 2 * (space.high - space.low)
            actions = actions.clip(space.low, space.high).astype(space.dtype)
        self.observations, rewards, terminated, truncated, info = self.vector.step(actions)
        truncated = truncated & ~terminated
        self._returns += rewards
        ended = terminated | truncated
        self.finished += self._returns[ended].tolist()
        self._returns[ended] = 0
        final = np.stack(list(info["final_obs"][truncated])) if truncated.any() else None
        return Step(rewards, terminated, truncated, final)

    @property
    def can_render(self) -> bool:
        return self.is_atari or "rgb_array" in self.vector.metadata.get("render_modes", [])

    def picture(self) -> Array:
        """Of the first environment, if made with `render`."""
        frames: Any = self.observations[0] if self.is_atari else self.vector.render()
        return np.asarray(frames[0])

    def close(self) -> None:
        self.vector.close()


def find(env_id: str) -> EnvSpec:
    module, _, name = env_id.rpartition(":")
    try:
        if module:
            import_module(module)
    except ImportError as error:
        raise Refusal(f"data.env_id {env_id}: can't import {module}: {error}") from None
    old = _OLD_ATARI_ID.fullmatch(name)
    if name not in gym.registry:
        if find_spec("ale_py"):
            import_module("ale_py")
        elif name.startswith("ALE/") or (old and (old[2] or old[1] == "Pong")):
            raise Refusal(
                f"{name} needs ale-py, which is GPL-2.0 and so not installed by default.",
                'make install EXTRA=atari, or pip install ".[atari]"',
            )
    if old and not module.removeprefix("ale_py") and f"ALE/{old[1]}-v5" in gym.registry:
        raise Refusal(
            f"{name} is an old Atari id.",
            f"data.env_id=ALE/{old[1]}-v5 data.env_options.repeat_action_probability=0",
        )
    with suppress(gym.error.Error):
        return _installed(gym.spec(name))
    nearest = get_close_matches(name, gym.registry, n=3) or ["CartPole-v1", "Pendulum-v1"]
    raise Refusal(
        f"data.env_id: Gymnasium has no {name}.",
        f"{', '.join(nearest)}, or my_module:MyEnv-v0 for one that my_module registers",
    )


def _installed(spec: EnvSpec) -> EnvSpec:
    if "gymnasium.envs.mujoco" in str(spec.entry_point) and not find_spec("mujoco"):
        raise Refusal(
            f"{spec.id} needs MuJoCo, which is not installed by default.",
            'make install EXTRA=mujoco, or pip install ".[mujoco]"',
        )
    return spec


def _is_image(space: gym.Space[Any]) -> bool:
    return isinstance(space, Box) and len(space.shape) in (2, 3) and sorted(space.shape)[-2] >= 8


def _ordinary(spec: EnvSpec, count: int, options: dict[str, Any], render: bool) -> VectorEnv:
    def make() -> gym.Env[Any, Any]:
        extra: dict[str, Any] = {"render_mode": "rgb_array"} if render else {}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*is out of date")
            env = gym.make(spec, disable_env_checker=True, **options | extra)
        space = env.observation_space
        if isinstance(space, Box):
            return env
        if not space.is_np_flattenable:
            env.close()
            raise Refusal(
                f"{spec.id} has the observation space {space}, which has no fixed size.",
                "an ObservationWrapper that gives a Box, Discrete, or a Tuple or Dict of those",
            )
        return gym.wrappers.FlattenObservation(env)

    return SyncVectorEnv([make] * count, autoreset_mode=AutoresetMode.SAME_STEP)


def _atari(spec: EnvSpec, count: int, options: dict[str, Any], render: bool) -> VectorEnv:
    settings: dict[str, Any] = ATARI | options | {"autoreset_mode": AutoresetMode.SAME_STEP}
    if render:  # the native vector environment can't render, but it can observe the whole screen
        settings |= {"img_height": 210, "img_width": 160, "grayscale": False, "stack_num": 1}
    return gym.make_vec(spec, count, "vector_entry_point", **settings)

"""A GIF of one episode."""

import os
from contextlib import closing
from pathlib import Path

from PIL import Image

from .data import Environments
from .envs import Array
from .network import ActorCritic
from .rollout import play

MAX_FRAMES = 400
MAX_SIDE = 320


def record(network: ActorCritic, data: Environments, greedy: bool, path: Path) -> str | None:
    """Returns why there is no GIF, or None. A twin that renders is given the same actions."""
    # Draw off screen and in silence.
    for name in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER", "PYGAME_HIDE_SUPPORT_PROMPT"):
        os.environ.setdefault(name, "dummy")
    frames: list[Image.Image] = []
    step, stride = 0, 1

    def watch(actions: Array) -> None:
        nonlocal step, stride
        if step % stride == 0:
            frames.append(Image.fromarray(twin.picture()))
            frames[-1].thumbnail((MAX_SIDE, MAX_SIDE))
            if len(frames) > MAX_FRAMES:  # a long episode is shown faster
                frames[:], stride = frames[::2], 2 * stride
        step += 1
        twin.step(actions)

    try:
        with closing(data.make([0])) as envs:
            if not envs.can_render:
                return "the environment has no rgb_array render mode"
            with closing(data.make([0], render=True)) as twin:
                play(network, envs, greedy, watch=watch)
        frames[0].save(path, save_all=True, append_images=frames[1:], duration=40, loop=0)
    except Exception as error:  # each renderer has errors of its own, as where there is no screen
        return str(error)
    return None

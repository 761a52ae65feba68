"""Patches of the launchers with which Lightning starts the ranks."""

from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any

from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher, subprocess_script

from .patching import replace


def start_ranks_with(popen: Callable[..., object]) -> None:
    """Replace its `Popen`. It still makes each rank's environment, and watches the process."""
    replace(subprocess_script, "subprocess", SimpleNamespace(Popen=popen))


@cache
def load_ranks_weights_with(hook: Callable[..., None]) -> None:
    """Give the module that hook for `load_state_dict`, as spawned ranks hand their weights back."""
    name = "_recover_results_in_main_process"
    stock = getattr(_MultiProcessingLauncher, name)

    def recover(launcher: Any, output: Any, trainer: Any) -> None:
        with trainer.lightning_module.register_load_state_dict_pre_hook(hook):
            stock(launcher, output, trainer)

    replace(_MultiProcessingLauncher, name, recover)

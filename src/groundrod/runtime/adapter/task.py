"""The user's task: its module, its data, and the optional hooks that either may have."""

from dataclasses import dataclass
from typing import Any, Literal, Self

from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden

from ..common.errors import Refusal

Hook = Literal[
    "check_new_run",
    "class_names",
    "describe_data",
    "example_input_array",
    "input_suffixes",
    "read_input",
    "read_inputs",
]
_EXAMPLES: dict[Hook, str] = {
    "read_input": "def read_input(self, path): return torch.from_numpy(numpy.load(path))\n"
    "  or, for one sample in each row of a file: def read_inputs(self, path): yield from ...",
    "class_names": 'class_names = ["cat", "dog"]',
    "example_input_array": "self.example_input_array = torch.zeros(2, 3, 64, 64), in __init__",
}


@dataclass(frozen=True)
class Task:
    model: LightningModule
    data: LightningDataModule | None

    @classmethod
    def in_trainer(cls, trainer: Trainer) -> Self:
        return cls(trainer.lightning_module, getattr(trainer, "datamodule", None))

    def require_trainable(self, label: str) -> None:
        """Refuse now what Lightning would only fail on once the run has begun."""
        for hook in ("training_step", "configure_optimizers"):
            if not is_overridden(hook, self.model):
                raise Refusal(f"{label}: the module has no {hook}().")
        if not is_overridden("train_dataloader", source := self.data or self.model):
            raise Refusal(
                f"there is no training data: {type(source).__name__} has no train_dataloader().",
                "add that method, or name a LightningDataModule in data._target_",
            )

    def has_stage(self, stage: Literal["test", "validation"]) -> bool:
        loader = "test_dataloader" if stage == "test" else "val_dataloader"
        has_step = is_overridden(f"{stage}_step", self.model)
        return has_step and is_overridden(loader, self.data or self.model)

    def hook(self, name: Hook) -> Any:
        """Return a hook or None. The data's wins, except where Lightning itself has the hook."""
        owners = (
            (self.model, self.data) if name == "example_input_array" else (self.data, self.model)
        )
        values = (getattr(owner, name, None) for owner in owners)
        return next((value for value in values if value is not None), None)

    def class_names(self) -> list[str] | None:
        names = self.hook("class_names")
        return None if names is None else [*map(str, names() if callable(names) else names)]


def missing_hook(name: Hook, purpose: str) -> Refusal:
    return Refusal(f"{purpose}, the task needs the hook {name}.", _EXAMPLES[name])

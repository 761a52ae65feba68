"""A look at learning: the loss, the gradients, the optimizers and the monitors."""

from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parameter import is_lazy

from ...adapter.safeguards.drift import fingerprint
from ...common.errors import first_few, suggest
from ...common.user_code import defined_at
from .findings import Finding, Verdict
from .holders import loose_layers
from .monitors import Unlogged
from .take import Observer, Record, Unchecked, observe

_EVERYWHERE = "on any machine"
_MOST_NAMED = 4


def judge(first: Record) -> Verdict:
    verdict = Verdict("a look at learning")
    if first.crash and first.crash.wanted_gpu:
        verdict.skipped = "the task needs a GPU."
    else:
        verdict.add(first.crash_finding(_EVERYWHERE, "the train command, for the whole traceback"))
    verdict.add(*first.safeguards(_EVERYWHERE, "finite"))
    for it in {(each.owner, each.monitor): each for each in reversed(first.all(Unlogged))}.values():
        if it.may_come_later:
            verdict.unchecked.append(f"{it.owner}, as your code logs {it.monitor} only later.")
        else:
            verdict.add(_unlogged(it))
    for seen in first.all(Lessons):
        verdict.add(*seen.findings)
        verdict.unchecked += [it.what for it in seen.unchecked]
    return verdict


def _unlogged(it: Unlogged) -> Finding:
    numbered = [name for name in it.logged if name.startswith(f"{it.monitor}/dataloader_idx_")]
    hint = suggest(it.monitor, numbered or it.logged)
    problem = f"{it.owner} is {it.monitor}, but nothing is logged under that name. {hint}"
    fix = "a name that the module passes to self.log in training or validation"
    return Finding("error", problem, it.owner, fix, _EVERYWHERE)


class Lessons:
    def __init__(self) -> None:
        self.findings: list[Finding] = []
        self.unchecked: list[Unchecked] = []

    def warn(self, names: list[str], problem: str, fix: str) -> None:
        if names:
            message = f"{first_few(names, _MOST_NAMED)}: {problem}"
            self.findings.append(Finding("warning", message, names[0], fix, _EVERYWHERE))


class Gradients(Observer):
    """Notes which parameters get a gradient, and which change."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        layers = {"model": pl_module} | loose_layers(trainer)
        self._weights: dict[Tensor, str] = {}
        for path, layer in layers.items():
            for name, weight in layer.named_parameters(path):
                self._weights.setdefault(weight, name)
        self._before = {it: fingerprint(it) for it in self._weights if not is_lazy(it)}
        self._reached: set[Tensor] = set()
        self._without_grad: set[Tensor] = set()  # in a layer that has run under no_grad
        self._batches = 0
        # A hook on a layer would go wherever the task copies, pickles or scripts that layer.
        self._hook = register_module_forward_pre_hook(self._note_no_grad)

    def _note_no_grad(self, layer: nn.Module, inputs: Any) -> None:
        whole = isinstance(layer, LightningModule)
        if self.trainer.training and not torch.is_grad_enabled() and not whole:
            self._without_grad.update(layer.parameters())

    def on_after_backward(self, trainer: Trainer, *_: Any) -> None:
        self._reached.update(it for it in self._weights if it.grad is not None)

    def on_before_optimizer_step(self, trainer: Trainer, *_: Any) -> None:
        self.on_after_backward(trainer)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self._batches += 1
        self.on_after_backward(trainer)

    def before_train_end(self) -> None:
        self._hook.remove()
        if self._batches:
            observe(self._lessons())

    def _lessons(self) -> Lessons:
        module, lessons = self.trainer.lightning_module, Lessons()
        groups = [group for it in self.trainer.optimizers for group in it.param_groups]
        optimized = {weight for group in groups for weight in group["params"]}
        if not optimized and not self._reached:  # it learns in another way, as a memory bank does
            lessons.unchecked.append(Unchecked("learning, as the module has no optimizer."))
            return lessons
        same = [it for it, before in self._before.items() if fingerprint(it) == before]
        still = [it for it in same if it.requires_grad and it.numel()]
        if still and not self._reached and len(same) == len(self._before):
            problem = f"No parameter got a gradient or changed in {self._batches} batches."
            fix = "returning a loss that is computed from the model, with no detach() or no_grad"
            where = defined_at(module.training_step) or "model"
            lessons.findings.append(Finding("error", problem, where, fix, _EVERYWHERE))
            return lessons
        if self._reached and len(same) == len(self._before) and not self.trainer.global_step:
            where = defined_at(module.training_step) or "model"
            problem = f"No optimizer stepped in {self._batches} batches, so no weight changed."
            fix = "calling step() on self.optimizers(), which manual optimization leaves to you"
            lessons.findings.append(Finding("warning", problem, where, fix, _EVERYWHERE))

        lessons.warn(
            [self._weights[it] for it in still if it in self._reached and it not in optimized],
            "these get gradients but are in no optimizer, so they never change.",
            "passing them to the optimizer, and nn.ModuleList for a list of layers. If they are "
            "meant to stay: requires_grad_(False)",
        )
        unreached = {it for it in still if it in optimized and it not in self._reached}
        unreached -= self._without_grad
        spare = unreached & self._spare_parts(module)
        lessons.warn(
            [name for it, name in self._weights.items() if it in unreached - spare],
            f"these are in an optimizer, but got no gradient in {self._batches} batches.",
            "looking for a layer that is never called, or a detach(), item() or torch.tensor() "
            "between it and the loss. If they are meant to stay: requires_grad_(False)",
        )
        if spare:
            first = next(name for it, name in self._weights.items() if it in spare)
            what = f"{len(spare)} parameters that these batches didn't use, such as {first}."
            lessons.unchecked.append(Unchecked(what))
        return lessons

    def _spare_parts(self, module: LightningModule) -> set[Tensor]:
        """Return parameters that may rightly go unused, while those around them are trained.

        Those are the spare heads of a library's model, and experts that a router chooses from.
        """
        found: set[Tensor] = set()
        for layer in module.modules():
            of_torch = type(layer).__module__.startswith("torch.nn.")
            in_a_library = not of_torch and not defined_at(type(layer)) and layer is not module
            chosen = isinstance(layer, nn.ModuleList | nn.ModuleDict)
            if (in_a_library or chosen) and self._reached.intersection(layer.parameters()):
                found.update(layer.parameters())
        return found

"""Notice ranks that no longer train one model."""

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from ...common.user_code import defined_at
from ...parallel import peers
from ..compat.ddp import shared_parameters
from ..compat.modules import own_part, unsharded_parameters
from ..compat.strategies import SHARDING
from .alarm import Alarm
from .edits import RATES, in_a_step, lines_with

_INTEGERS = {1: torch.int8, 2: torch.int16}
_ROUNDING = {"rtol": 1e-5, "atol": 1e-7}  # between nodes whose processors differ


def check_one_model(trainer: Trainer, alarm: Alarm, when: str, edited: dict[str, str]) -> None:
    """Compare the weights and learning rates of all ranks, which call this together.

    Sharded weights are rightly each rank's own, and buffers are seen to as batches change them.
    """
    module = trainer.lightning_module
    replicated = isinstance(trainer.strategy.model, DistributedDataParallel)
    weights = shared_parameters(module) if replicated else {}
    if isinstance(trainer.strategy, SHARDING):  # what the user's own wrapping has left out
        weights = unsharded_parameters(trainer.strategy.model or module)
    own: dict[str, object] = {}  # the rates first, because they make the weights differ too
    for number, optimizer in enumerate(trainer.optimizers):
        for place, group in enumerate(optimizer.param_groups):
            if group.get("lr") is not None:
                name = f"the learning rate of optimizer {number}, group {place},"
                own[name] = f"{float(group['lr']):.9g}"
    own |= {name: fingerprint(weight) for name, weight in weights.items()}
    ranks = peers.gather((own, edited))
    (first, *others), edits = (it for it, _ in ranks), [it for _, it in ranks]
    for rank, other in enumerate(others, 1):
        for name in (name for name in first | other if first.get(name) != other.get(name)):
            comparable = all(name in each for each in (first, *others)) and name in weights
            if comparable and _differs_by_rounding_only(weights[name]):
                continue
            cause, fix = _cause(trainer, name if name in weights else RATES, edits)
            alarm.error(
                "drift",
                f"rank 0 and rank {rank} hold different values of {name} {when} "
                f"(step {trainer.global_step}).\n  {cause}",
                f"{fix}. If the difference is intended: run.checks=warn",
                f"model.{name}" if name in weights else defined_at(module.configure_optimizers),
            )
            return


def _cause(trainer: Trainer, name: str, edits: list[dict[str, str]]) -> tuple[str, str]:
    """Return it with its fix. `edits` are the lines at which each rank's hooks have made some."""
    module, places = trainer.lightning_module, [it.get(name) for it in edits]
    for rank, place in enumerate(places):
        if place and places.count(place) < len(places):
            return (
                f"{place} changes it on rank {rank}, but not on every rank.",
                "doing that on every rank",
            )
    if places[0]:
        cause = f"{places[0]} changes it on each rank by that rank's own number or batch."
        return cause, "working it out from what all ranks have alike, such as self.global_step"
    if name == RATES:
        lines = lines_with(getattr(module.training_step, "__code__", None), "lr".__eq__)
        where = next(iter(lines), None) or defined_at(module.configure_optimizers)
        return (
            f"The rate from {where} follows each rank's own value.",
            "a logged value, which is pooled",
        )
    if isinstance(trainer.strategy, SHARDING):
        return "FSDP doesn't wrap its layer, so the ranks don't share its gradients.", "wrapping it"
    return in_a_step(module, name)


def fingerprint(weight: Tensor) -> tuple[int, ...]:
    """Sum the bits, which any change of a value alters, and every third's, which a move does."""
    values = own_part(weight.detach()).to_dense().contiguous().reshape(-1)
    bits = values.view(_INTEGERS.get(values.element_size(), torch.int32))
    return len(bits), int(bits.sum(dtype=bits.dtype)), int(bits[::3].sum(dtype=bits.dtype))


def _differs_by_rounding_only(weight: Tensor) -> bool:
    own = weight.detach().to_dense().cpu()
    if len(set(peers.gather(own.shape))) > 1:
        return False
    first = peers.copy_from(0, own)
    return all(peers.gather(torch.allclose(own, first, equal_nan=True, **_ROUNDING)))

"""Lightning's DDP strategy, for modules that freeze, unfreeze or skip parameters as they like."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, Self

import torch
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, distributed
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.optim import LBFGS, Optimizer

from ..common.config.settings import Checks
from ..common.errors import Refusal
from ..parallel import peers
from .compat import loop_events, strategy_settings
from .compat.ddp import CompletingDDP, share_buffers, shared_parameters, trains_only
from .compat.strategies import zero_for_a_skip
from .cpu_gradients import CpuGradients


class OneModelStrategy(DDPStrategy, loop_events.LoopListener):
    """It is mixed into a strategy that has been built, so it has no constructor of its own."""

    def checking(self, checks: Checks) -> Self:
        self._checks = checks
        return self

    @property
    def model_group(self) -> Any:
        """For the model's own tensors, which stock DDP exchanges too: gradients and buffers."""
        return _gradient_group(distributed.group.WORLD)

    def setup_distributed(self) -> None:
        with peers.checked_collectives(
            self.process_group_backend == "gloo" and self._checks != "off"
        ):
            super().setup_distributed()

    def configure_ddp(self) -> None:
        module = self.lightning_module
        assert module
        for name, weight in (*module.named_parameters(), *module.named_buffers()):
            if is_lazy(weight):
                raise Refusal(
                    f"{name} belongs to a lazy layer, so it has no shape yet, and the ranks can't "
                    "share it.",
                    "running one batch through the model in its __init__ or setup(), or giving the "
                    "layer its input size",
                )
        self._known = set(module.parameters())
        self._has_own_backward = is_overridden("backward", module)
        with strategy_settings.wrapping(self, self._wrap, self.model_group):
            super().configure_ddp()
        self._cpus: CpuGradients | None = None
        if self.root_device.type == "cpu":
            ours = _cpu_gradients(distributed.group.WORLD, self.model_group, self.num_nodes == 1)
            self._cpus = ours if ours.is_needed else None
        loop_events.listen(module.trainer, self)

    def _wrap(self, **options: Any) -> CompletingDDP:
        assert self.lightning_module
        options = strategy_settings.read(self).wrapper_options | options
        options.pop("find_unused_parameters", None)  # it copes with those either way
        options |= {
            "device_ids": self.determine_ddp_device_ids(),
            "process_group": self.model_group,
        }
        return CompletingDDP(self.lightning_module, **options)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        # Only now, because DDP takes one such hook, and the user's code may have given it one.
        wrapper = self.model
        if isinstance(wrapper, CompletingDDP) and self._cpus and not wrapper.communication:
            wrapper.register_comm_hook(self._cpus, CpuGradients.average)
        return zero_for_a_skip(self, super().training_step(*args, **kwargs))

    def add_up(self, values: Tensor) -> None:
        """Replace values that belong to the model by their sums over the ranks."""
        if self._cpus and self._cpus.shared:
            self._cpus.shared.add(values)
        else:
            distributed.all_reduce(values, group=self.model_group)

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        """Let gradients through, as on one process, where it returns the tensor itself."""
        learns = tensor.requires_grad and torch.is_grad_enabled()
        return super().all_gather(tensor, group, sync_grads or learns)

    def backward(
        self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any
    ) -> Tensor:
        """Do what Lightning does, and complete the gradients before any hook looks at them."""
        module, precision, wrapper = self.lightning_module, self.precision_plugin, self.model
        assert module
        if not isinstance(wrapper, CompletingDDP) or not wrapper.require_backward_grad_sync:
            return super().backward(closure_loss, optimizer, *args, **kwargs)
        self.pre_backward(closure_loss)
        wrapper = self._follow_parameters(wrapper, closure_loss)
        closure_loss = precision.pre_backward(closure_loss, module)
        wrapper.expect_backward()
        if self._has_own_backward:
            wrapper.complete_at_the_end_of(closure_loss)
        precision.backward(closure_loss, module, optimizer, *args, **kwargs)
        wrapper.complete()
        return precision.post_backward(closure_loss, module)

    def _follow_parameters(self, wrapper: CompletingDDP, loss: Tensor) -> CompletingDDP:
        """Wrap the module anew if it trains a parameter that the wrapper doesn't average."""
        module = wrapper.module
        if trains_only(module, wrapper.averaged):
            return wrapper
        weights = shared_parameters(module).values()
        if all(not each.requires_grad or each in wrapper.averaged for each in weights):
            return wrapper
        for weight in weights:
            if weight not in self._known:  # each rank has made it from its own random numbers
                distributed.broadcast(weight.data, 0, self.model_group)
        self._known = set(module.parameters())
        self.model = fresh = self._wrap(also=wrapper.averaged, init_sync=False)
        fresh.take_over(wrapper, loss)
        return fresh

    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any], *args: Any, **kwargs: Any
    ) -> Any:
        if isinstance(optimizer, LBFGS):  # its search must take the same turns on every rank
            closure = partial(self._mean_loss, closure)
        return super().optimizer_step(optimizer, closure, *args, **kwargs)

    def _mean_loss(self, closure: Callable[[], Any]) -> Any:
        loss = closure()
        return loss if loss is None else self.reduce(loss.detach().clone(), self.model_group)

    def on_validation_start(self) -> None:
        if isinstance(self.model, DistributedDataParallel):
            share_buffers(self.model)

    # A hook may have changed them on rank 0 alone, or put in others as WeightAveraging does.
    before_validation_batches = before_first_batch = on_validation_start

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        """Go past the wrapper, whose collectives would need equally many batches on each rank."""
        assert self.lightning_module
        with self.precision_plugin.val_step_context():
            return self.lightning_module.validation_step(*args, **kwargs)

    def teardown(self) -> None:
        if isinstance(self.model, CompletingDDP):
            self.model.retire()
            self.model, self._cpus = self.lightning_module, None
        super().teardown()


@lru_cache(1)
def _gradient_group(world: object) -> Any:
    """Give gloo's gradients a group of their own, as peers.py explains. It serves every `fit`.

    NCCL's stay in the default one, since each further group costs GPU memory.
    """
    return peers.new_group() if distributed.get_backend() == "gloo" else None


@lru_cache(1)
def _cpu_gradients(world: object, group: Any, on_one_machine: bool) -> CpuGradients:
    return CpuGradients(group, on_one_machine)

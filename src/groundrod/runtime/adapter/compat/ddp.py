"""Make torch's DistributedDataParallel put up with parameters that come and go."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from lightning.pytorch.overrides.distributed import prepare_for_backward
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from .flight_recorder import collectives_begun

_USAGE = "_gradient_usage"


def shared_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """Return the parameters by name, without those that the module tells DDP to leave alone."""
    ignored = getattr(module, "_ddp_params_and_buffers_to_ignore", ())
    return {name: weight for name, weight in module.named_parameters() if name not in ignored}


def trains_only(module: nn.Module, weights: Collection[Tensor]) -> bool:
    """It is asked in each step, and so spares itself the names that `parameters()` makes."""
    for weight in module._parameters.values():
        if weight is not None and weight.requires_grad and weight not in weights:
            return False
    return all(it is None or trains_only(it, weights) for it in module._modules.values())


class CompletingDDP(DistributedDataParallel):
    """Replaces `find_unused_parameters=True`.

    That costs a collective in each step, breaks reentrant checkpointing, and hangs on a loss that
    reaches no parameter.

    DDP's reducer waits for a gradient of every parameter. After the backward pass, `complete` gives
    it zeros for the missing ones. One further parameter, which only the reducer knows, has as its
    gradient a flag for each real one. So the ranks learn, in the same collective, which parameters
    got no gradient anywhere. Those keep `grad=None`, as on one process.
    """

    def __init__(self, module: Any, also: Collection[Tensor] = (), **options: Any) -> None:
        """Average the gradients of the trainable parameters, and of those in `also`."""
        everything = list(shared_parameters(module).values())
        weights = [weight for weight in everything if weight.requires_grad or weight in also]
        like = weights[0] if weights else torch.zeros((), device=module.device)
        usage = nn.Parameter(like.new_zeros(len(weights)))
        with _trainable(weights):
            module.register_parameter(_USAGE, usage)
            try:
                super().__init__(module, **options)
            finally:
                delattr(module, _USAGE)
            nodes = [get_gradient_edge(weight).node for weight in weights]
        self.averaged = set(weights)
        self._weights, self._usage, self._all_used = weights, [usage], torch.ones_like(usage)
        self._sparse = {m.weight for m in module.modules() if getattr(m, "sparse", None) is True}
        self._reached: set[int] = set()
        self._handles = [
            node.register_hook(partial(_note, self._reached, number))
            for number, node in enumerate(nodes)
        ]
        self._awaited = False
        # Two sparse gradients may share their values, which the reducer would divide twice.
        self._handles += [w.register_hook(Tensor.clone) for w in self._sparse if w.requires_grad]
        self.communication: tuple[object, Any] | None = None
        self.keeps_own_buffers = False  # even between the epochs
        self.exchanges_in_forward = False  # whether the module has called a collective there

    def _check_sync_bufs_pre_fwd(self) -> bool:
        return False  # that would replace what the other ranks' batches have added

    def _run_ddp_forward(self, *inputs: Any, **options: Any) -> Any:
        before = collectives_begun()
        output = super()._run_ddp_forward(*inputs, **options)  # type: ignore[no-untyped-call]
        self.exchanges_in_forward |= collectives_begun() != before
        return output

    def register_comm_hook(self, state: object, hook: Any) -> None:
        super().register_comm_hook(state, hook)
        self.communication = state, hook

    def expect_backward(self) -> None:
        self._reached.clear()
        self._awaited = True

    def complete(self) -> None:
        """Finish the reduction that a backward pass has begun, or has not even begun."""
        if not self._awaited:
            return
        self._awaited = False
        (usage,), flags, missing = self._usage, self._all_used, []
        if len(self._reached) < len(self._weights):
            missing = [w for number, w in enumerate(self._weights) if number not in self._reached]
            flags = usage.new_tensor([weight.grad is not None for weight in self._weights])
        with _trainable(missing):
            torch.autograd.backward([*missing, usage], [*map(self._zeros, missing), flags])
        if missing:
            assert usage.grad is not None
            for weight, share_of_ranks in zip(self._weights, usage.grad.tolist(), strict=True):
                if not share_of_ranks:
                    weight.grad = None
        usage.grad = None

    def complete_at_the_end_of(self, loss: Tensor) -> None:
        """Complete within `loss.backward()`, for code that goes on to use the gradients."""
        engine = torch.autograd.Variable._execution_engine
        loss.register_hook(lambda _: engine.queue_callback(self.complete))

    def _zeros(self, weight: Tensor) -> Tensor:
        if weight in self._sparse:
            return torch.zeros_like(weight).to_sparse(1)
        return weight.new_zeros(()).expand_as(weight)

    def take_over(self, old: "CompletingDDP", loss: Tensor) -> None:
        """Stand in for `old` between its forward pass and the backward pass."""
        old.retire()
        self.keeps_own_buffers = old.keeps_own_buffers
        if old.communication:
            self.register_comm_hook(*old.communication)
        prepare_for_backward(self, loss)

    def retire(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._remove_autograd_hooks()  # type: ignore[no-untyped-call]


def share_buffers(wrapper: DistributedDataParallel) -> None:
    """Give all ranks rank 0's buffers, as DDP's `forward` would unless it was told not to."""
    wanted = getattr(wrapper, "forward_sync_buffers", wrapper.broadcast_buffers)
    if wrapper.modules_buffers and wanted and not getattr(wrapper, "keeps_own_buffers", False):
        wrapper._sync_buffers()


def _note(reached: set[int], number: int, *gradients: object) -> None:
    reached.add(number)


@contextmanager
def _trainable(weights: Collection[Tensor]) -> Iterator[None]:
    frozen = [weight for weight in weights if not weight.requires_grad]
    for weight in frozen:
        weight.requires_grad = True
    try:
        yield
    finally:
        for weight in frozen:
            weight.requires_grad = False

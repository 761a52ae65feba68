"""Hogwild as a Lightning strategy."""

from collections.abc import Sequence
from typing import Any, Literal, TypeVar, get_args

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle
from torchmetrics import Metric
from torchmetrics.utilities.distributed import gather_all_tensors

from ...common.config.settings import Sharing
from ...common.errors import Refusal
from ...common.processes import COLLECTIVE_TIMEOUT
from ...parallel.peers import without_gloos_greeting
from ..compat import loop_events
from ..compat.strategies import syncs_batchnorm, zero_for_a_skip
from ..safeguards import boundary
from . import optimizers
from .meetings import Meetings
from .turns import Turns
from .weights import Replica, Weights

T = TypeVar("T")


class HogwildStrategy(DDPStrategy):
    """Use with `Trainer(accelerator="cpu", devices=WORKERS)`.

    `replica_device` is where workers compute, each on a copy of its own: "cuda" (dealt over the
    visible GPUs), "cuda:1", "mps", "cpu", or a list to deal over. With None they compute on the
    shared weights themselves.
    """

    in_lockstep = False  # so no collective may be tied to a step

    def __init__(
        self,
        replica_device: str | Sequence[str] | None = None,
        optimizer_state: Sharing = "auto",
        start_method: Literal["spawn", "fork"] = "spawn",
    ) -> None:
        if optimizer_state not in get_args(Sharing):
            raise ValueError(f"optimizer_state is auto, shared or private, not {optimizer_state!r}")
        if start_method not in ("spawn", "fork"):
            raise ValueError(f"start_method is spawn or fork, not {start_method!r}")
        super().__init__(
            process_group_backend="gloo", start_method=start_method, timeout=COLLECTIVE_TIMEOUT
        )
        names = [replica_device] if isinstance(replica_device, str) else replica_device or []
        self.replica_devices = [torch.device(name) for name in names]
        self.sharing = optimizer_state
        self._device = torch.device("cpu")  # until setup, so that Lightning launches CPU processes
        self._weights: Weights | None = None
        self._meetings: Meetings | None = None
        self._hooks: list[RemovableHandle] = []

    @property
    def root_device(self) -> torch.device:
        return self._device

    @property
    def apart(self) -> bool:
        """Whether the workers are running on their own, between two meetings."""
        return self._meetings is not None and self._meetings.apart

    def __getstate__(self) -> dict[str, Any]:
        if not torch.distributed.is_initialized():  # about to be sent to spawned workers
            boundary.check({"model": self.lightning_module}, "spawn", "a hogwild worker")
        return super().__getstate__()

    def set_world_ranks(self) -> None:
        """Refuse what can't work. Lightning first calls this while it builds the Trainer."""
        if self.num_nodes > 1:
            raise Refusal("hogwild shares memory, which several machines can't.", "strategy ddp")
        if not isinstance(self.accelerator, CPUAccelerator):
            raise Refusal(
                "hogwild's workers are CPU processes that place their own replicas.",
                'Trainer(accelerator="cpu", strategy=HogwildStrategy(replica_device="cuda"))',
            )
        super().set_world_ranks()

    def setup_distributed(self) -> None:
        self._meetings = None  # an earlier fit may have ended with the workers apart
        with without_gloos_greeting():
            super().setup_distributed()

    def setup(self, trainer: Trainer) -> None:
        module = trainer.lightning_module
        if syncs_batchnorm(self) or any(
            isinstance(layer, torch.nn.SyncBatchNorm) for layer in module.modules()
        ):
            raise Refusal(
                "hogwild can't run SyncBatchNorm, which makes workers wait for each other.",
                "plain BatchNorm, whose statistics hogwild shares",
            )
        self._choose_device()
        self.precision_plugin.convert_module(module)
        self.model_to_device()
        self._weights = (Replica if self.replica_devices else Weights)(module)
        self._weights.detach()  # until the workers part, which a finished fit never does
        for metric in (layer for layer in module.modules() if isinstance(layer, Metric)):
            metric.distributed_available_fn = _Together(self)
            metric.dist_sync_fn = metric.dist_sync_fn or _gather_through_host
        if trainer.state.fn == TrainerFn.FITTING:
            self.setup_optimizers(trainer)
            for optimizer in self.optimizers:
                optimizers.check(optimizer, self.sharing, on_device=self._device.type != "cpu")
            self._meetings = Meetings(trainer, self._weights)
            loop_events.listen(trainer, self._meetings)
        self.setup_precision_plugin()

    def _choose_device(self) -> None:
        if not self.replica_devices:
            return
        device = self.replica_devices[self.local_rank % len(self.replica_devices)]
        if device.type == "cuda":
            if not torch.cuda.is_available():
                raise Refusal(f"replica_device is {device}, but torch sees no usable GPU.")
            if device.index is None:
                device = torch.device("cuda", self.local_rank % torch.cuda.device_count())
            torch.cuda.set_device(device)
        self._device = device
        if isinstance(self.precision_plugin, MixedPrecision):
            self.precision_plugin.device = device.type

    def on_train_start(self) -> None:
        # Not in setup: a checkpoint's optimizer state is loaded in between.
        assert self._weights
        for optimizer in self.optimizers:
            optimizers.place_state(optimizer, self.sharing)
            turns = Turns() if optimizers.divides_by_shared_state(optimizer, self.sharing) else None
            if turns:  # in this order, a replica's transfers happen outside its turn
                self._hooks.append(optimizer.register_step_post_hook(turns.leave))
            self._hooks += self._weights.serve(optimizer)
            if turns:
                self._hooks.append(optimizer.register_step_pre_hook(turns.enter))

    def teardown(self) -> None:
        """Be ready for another `fit`, to which the module may bring the same optimizers."""
        while self._hooks:
            self._hooks.pop().remove()
        super().teardown()
        self._device = torch.device("cpu")

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        return zero_for_a_skip(self, super().training_step(*args, **kwargs))

    def meet(self) -> None:
        assert self._meetings
        self._meetings.call()

    def lightning_module_state_dict(self) -> dict[str, Any]:
        """Hold the other workers still. Lightning asks for this first when it saves."""
        if self.apart and self.is_global_zero:
            assert self._weights
            assert self._meetings
            self._weights.push()
            self._meetings.hold_others()
            self._weights.refresh()
        return _each_alone(super().lightning_module_state_dict())

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        saved: dict[str, Any] = super().optimizer_state(optimizer)
        return saved | {"state": {i: _each_alone(dict(s)) for i, s in saved["state"].items()}}

    def save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        super().save_checkpoint(*args, **kwargs)
        if self._meetings:
            self._meetings.release()

    # Apart, collectives involve this worker alone. Together, they go through the host.

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if not self.apart:
            super().barrier()

    def broadcast(self, obj: T, src: int = 0) -> T:
        if self.apart:
            return obj
        if isinstance(obj, Tensor):
            return super().broadcast(obj.cpu(), src).to(obj.device)  # type: ignore[return-value]
        return super().broadcast(obj, src)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if self.apart or not isinstance(tensor, Tensor):
            return tensor
        return super().reduce(tensor.cpu(), group, reduce_op).to(tensor.device)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return decision if self.apart else super().reduce_boolean_decision(decision, all)

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if self.apart:
            return tensor.unsqueeze(0)
        return super().all_gather(tensor.cpu(), group, sync_grads).to(tensor.device)


class _Together:
    """Tells torchmetrics whether it may sync. A copy of the metric must not copy the strategy."""

    def __init__(self, strategy: HogwildStrategy | None = None) -> None:
        self._strategy = strategy

    def __call__(self) -> bool:
        together = self._strategy is not None and not self._strategy.apart
        return together and torch.distributed.is_initialized()

    def __deepcopy__(self, memo: Any) -> "_Together":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _Together, ()


def _gather_through_host(tensor: Tensor, group: Any = None) -> list[Tensor]:
    return [part.to(tensor.device) for part in gather_all_tensors(tensor.cpu(), group)]


def _each_alone(state: dict[str, Any]) -> dict[str, Any]:
    """Give shared tensors storages of their own size, or torch.save would write whole blocks.

    These are views, so they cost no memory.
    """
    for name, value in state.items():
        if isinstance(value, Tensor) and value.is_cpu and not value.is_sparse and value.is_shared():
            first, width = value.storage_offset(), value.element_size()
            last = first + sum(
                (n - 1) * by for n, by in zip(value.shape, value.stride(), strict=True)
            )
            own = value.untyped_storage()[first * width : max(first, last + 1) * width]
            state[name] = value.new_empty(0).set_(own, 0, value.shape, value.stride())
    return state

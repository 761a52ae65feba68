"""Importing this puts each rank of a CPU run on the simulated device, and joins them strictly.

`callbacks.gpus._target_=simulated_gpus.Marker` imports it. Never do so in pytest's own process.
"""

import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import sharding
import strict_nccl
import sync_batch_norm
import torch
from lightning.pytorch import Callback
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from torch import Tensor, distributed
from torch.distributed._shard.sharded_tensor import api as sharded_tensors

from groundrod.runtime.common import user_code
from groundrod.runtime.common.planning import rules
from groundrod.runtime.tools.check.simulator import simulated_device
from groundrod.runtime.tools.check.simulator.device_requests import STAND_IN, place_named
from groundrod.runtime.tools.check.simulator.device_rules import (
    MixingRules,
    Place,
    place_of,
    tensors_in,
)

# For these the host waits for the device, as `torch.cuda.set_sync_debug_mode` shows on a GPU.
READS = {
    "item",
    "tolist",
    "__float__",
    "__int__",
    "__bool__",
    "__index__",
    "__format__",
    "__repr__",
}
READS |= {"nonzero", "equal", "allclose", "masked_select", "unique", "__reduce_ex__"}
SEE_CUDA = ("groundrod.runtime.adapter.safeguards.finite", "torch.nn.modules.batchnorm")
WAITS = Counter()  # of the host, by the line


class Marker(Callback):
    pass


def scaled():
    """16-mixed, which Lightning would turn into bfloat16 on a CPU."""
    return MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64))


def stock_ddp():
    return DDPStrategy(process_group_backend=strict_nccl.NAME, start_method="fork")


def host_waits(frame):
    WAITS[f"{'/'.join(Path(frame.f_code.co_filename).parts[-2:])}:{frame.f_lineno}"] += 1
    strict_nccl.wait_for_the_stream()


class Stream(MixingRules):
    def _run(self, func, args, kwargs):
        if not func.is_view:
            strict_nccl.wait_for(tensors_in([args, kwargs]))
        return super()._run(func, args, kwargs)


class Device(simulated_device.SimulatedDevice):
    def __init__(self):
        super().__init__(self.complain)
        self._rules = Stream(self.complain)

    def complain(self, breach):
        raise RuntimeError(f"{breach.operation}: expected all tensors to be on the same device")

    def _call(self, name, func, args, kwargs, caller):
        first = place_of(args[0]) if args and isinstance(args[0], Tensor) else None
        result = super()._call(name, func, args, kwargs, caller)
        if name in ("to", "cpu", "cuda", "copy_", "type_as") and isinstance(result, Tensor):
            places = {first, place_of(args[1] if name == "copy_" else result)}
            moves = places == {Place.HOST, Place.DEVICE} and not kwargs.get("non_blocking")
        else:
            wanted = place_named(kwargs.get("device")) or (name == "new_tensor" and first)
            moves = name in ("tensor", "as_tensor", "new_tensor") and wanted is Place.DEVICE
            moves = moves and (first is not Place.DEVICE or name == "new_tensor")
        if first is Place.DEVICE and name in READS:
            host_waits(caller)
            return super()._call(name, func, args, kwargs, caller)
        if moves:
            host_waits(caller)
        return result


def copy_shards(tensor, memo):
    """Not as one operation, since within one the simulation shows a tensor's real device."""
    copy = sharded_tensors._SHARDED_OPS[Tensor.__deepcopy__]
    return copy([type(tensor)], (tensor, memo), {}, tensor._process_group)


def device_for_objects(group=None, real=distributed.distributed_c10d._get_object_coll_device):
    return STAND_IN if distributed.get_backend(group) == strict_nccl.NAME else real(group)


def resize_in_turn(storage, size, real=torch.UntypedStorage.resize_):
    """FSDP frees memory that a collective is still to fill, which a stream would put in order."""
    if work := getattr(storage, "work", None):
        strict_nccl.spin_until_done(work)
    return real(storage, size)


def backend(*arguments, real=rules._backend):
    chosen = real(*arguments)
    return (strict_nccl.NAME, "for this test") if chosen[0] else chosen


def sees_cuda(caller, real=simulated_device._sees_cuda):
    return caller.f_globals.get("__name__") in SEE_CUDA or real(caller)


def is_users_file(name, real=user_code.is_users_file):
    return name not in (__file__, strict_nccl.__file__, sync_batch_norm.__file__) and real(name)


for name, module in [*sys.modules.items()]:
    if name.startswith("groundrod.") and hasattr(module, "is_users_file"):
        module.is_users_file = is_users_file
SingleDeviceStrategy.root_device, sharding.DEVICE = STAND_IN, STAND_IN
distributed.Backend.register_backend(strict_nccl.NAME, strict_nccl.StrictGroup, devices=["cpu"])
distributed.distributed_c10d._get_object_coll_device = device_for_objects
distributed.distributed_c10d._get_pg_default_device = device_for_objects  # of FSDP's shards
sharded_tensors.ShardedTensor.__deepcopy__ = copy_shards
torch._C._distributed_c10d._dump_nccl_trace = strict_nccl.dump
strict_nccl.on_barrier = lambda: host_waits(sys._getframe(2))
torch.cpu.current_device = lambda: str(STAND_IN)  # for FSDP
torch.UntypedStorage.resize_ = resize_in_turn
arrived = SimpleNamespace(query=lambda: True)
torch.cuda.current_stream = lambda device=None: SimpleNamespace(record_event=lambda: arrived)
rules._backend, simulated_device._sees_cuda = backend, sees_cuda
CPUAccelerator.get_parallel_devices = staticmethod(lambda count: [STAND_IN] * count)
sync_batch_norm.install()
Device().install()

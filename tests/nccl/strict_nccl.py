"""A process group for the simulated device that is as unforgiving as NCCL.

Its rules, each with its source. "The guide" is NVIDIA's NCCL User Guide, and ProcessGroupNCCL.cpp
and NCCLUtils.hpp are in torch/csrc/distributed/c10d.

1. It takes only tensors that are on the device, dense and contiguous: `check_gpu_single_tensor` in
   ProcessGroupNCCL.cpp.
2. It takes only types of `ncclDataType` in NCCLUtils.hpp, and no bitwise reduction, as the docs of
   `torch.distributed.ReduceOp` say.
3. A call returns once it is queued: "CUDA Stream Semantics" in the guide. Only `barrier` blocks the
   host, as the docs of `torch.distributed.barrier` say.
4. A dead peer is never reported. "Fault Tolerance" in the guide leaves it to the program to tell
   the other ranks.
5. The host spins while it waits: `cudaDeviceScheduleAuto` in CUDA's cuda_runtime_api.h.
6. Collectives are paired by their order alone. "Collective Operations" in the guide says that other
   counts or types give "undefined behavior, including hangs, crashes, or data corruption". Here
   different operations hang, and different sizes or types give garbage.

It differs in one way: the host stops at the first operation on a result, where a GPU would queue
that too. Each collective is noted as torch's flight recorder would.
"""

import pickle
import queue
import sys
import threading
import time
import traceback
from contextlib import suppress
from functools import reduce
from types import SimpleNamespace

import torch
from torch import distributed
from torch._C._distributed_c10d import _create_work_from_future
from torch.distributed import ReduceOp
from torch.utils._python_dispatch import _disable_current_modes

from groundrod.runtime.tools.check.simulator.device_rules import Place, place_of, storage_of

NAME = "strict"
TYPES = {torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64}
TYPES |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}
REDUCTIONS = [
    (ReduceOp.SUM, torch.add),
    (ReduceOp.AVG, torch.add),
    (ReduceOp.PRODUCT, torch.mul),
    (ReduceOp.MIN, torch.minimum),
    (ReduceOp.MAX, torch.maximum),
]
RECORDED = []  # every collective that this process has queued


def spin_until_done(work):
    while not work.retired: time.sleep(0)  # noqa: E701  # fmt: skip


def wait_for(tensors):
    for tensor in tensors:
        if work := getattr(storage_of(tensor), "work", None):
            spin_until_done(work)


def wait_for_the_stream():
    if RECORDED:
        spin_until_done(RECORDED[-1])


def dump(entries, stacks, only_active):
    """Stands in for `_dump_nccl_trace`."""
    status, kept = {}, RECORDED[-2000:]
    for work in kept:
        own = status.setdefault(work.pg_id, {"last_completed_collective": -1})
        own["last_enqueued_collective"] = work.collective_seq_id
        own |= {"last_completed_collective": work.collective_seq_id} if work.retired else {}
    found = [vars(it) | ({} if stacks else {"frames": []}) for it in kept if entries]
    return pickle.dumps({"pg_status": status, "entries": found})


def require_fit(tensor):
    if tensor.is_sparse:
        raise RuntimeError("NCCL does not support all_reduce with sparse tensors.")
    if tensor.dtype not in TYPES:
        raise TypeError(f"Input tensor data type is not supported for NCCL: {tensor.dtype}")
    layouts = [torch.contiguous_format, *[torch.channels_last] * (tensor.ndim == 4)]
    if not any(tensor.is_contiguous(memory_format=it) for it in layouts):
        raise ValueError("Tensors must be contiguous")


def as_like(raw, like):
    """Read another rank's bytes as if it had sent what this one has."""
    padded = bytearray(raw[: like.nbytes].ljust(like.nbytes, b"\0"))
    return torch.frombuffer(padded, dtype=like.dtype) if padded else like


class StrictGroup(distributed.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.store, self.begun, self.queue = store.clone(), 0, queue.SimpleQueue()
        threading.Thread(target=self.work, daemon=True).start()

    def getBackendName(self):
        return NAME

    def _get_sequence_number_for_group(self):
        return self.begun

    def _set_sequence_number_for_group(self):
        pass

    @property
    def group_name(self):
        return distributed.distributed_c10d._world.pg_names[self]

    def enqueue(self, name, sent, outputs, combine):
        """`combine` makes the flat outputs from all ranks' flat inputs."""
        stack = [*traceback.walk_stack(sys._getframe())]
        # What torch's C++ code makes, the simulation can't place.
        from_python = any("distributed_c10d" in it.f_code.co_filename for it, _ in stack[:4])
        if from_python and Place.HOST in map(place_of, (sent, *outputs)):
            raise RuntimeError("No backend type associated with device type cpu")
        wait_for([sent])
        self.begun += 1
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            for tensor in (sent, *outputs):
                require_fit(tensor)
            own = sent.detach().reshape(-1).clone()
        work = SimpleNamespace(
            process_group=(self.group_name, ""),
            pg_id=id(self),
            collective_seq_id=self.begun,
            is_p2p=False,
            profiling_name=f"nccl:{name}",
            input_sizes=[[*sent.shape]],
            input_dtypes=[str(sent.dtype)],
            time_created_ns=time.time_ns(),
            retired=False,
            state="scheduled",
            frames=[
                {"filename": it.f_code.co_filename, "line": line, "name": it.f_code.co_name}
                for it, line in stack
            ],
        )
        RECORDED.append(work)
        for tensor in outputs:
            storage_of(tensor).work = work
        self.queue.put((work, own, outputs, combine))
        (future := torch.futures.Future()).set_result(outputs)
        return _create_work_from_future(future)

    def work(self):
        with suppress(distributed.DistError), torch.inference_mode():
            while True:
                work, own, outputs, combine = self.queue.get()
                raw, number = own.view(torch.uint8).numpy().tobytes(), work.collective_seq_id
                self.store.set(f"{number}/{self.rank()}", pickle.dumps((work.profiling_name, raw)))
                ranks = [
                    pickle.loads(self.store.get(f"{number}/{it}")) for it in range(self.size())
                ]
                if any(name != work.profiling_name for name, _ in ranks):
                    return
                values = combine([as_like(raw, own) for _, raw in ranks])
                for output, value in zip(outputs, values, strict=False):
                    output.data.copy_(value.view(output.shape))
                work.retired = True

    def reduction(self, options):
        wanted = options.reduceOp if options else ReduceOp.SUM
        if not (found := [it for op, it in REDUCTIONS if wanted == op]):
            raise ValueError("Cannot use a bitwise ReduceOp with NCCL")
        if wanted == ReduceOp.AVG:
            return lambda ranks: sum(ranks) / len(ranks)
        return lambda ranks: reduce(found[0], ranks)

    def allreduce(self, tensors, opts=None):
        total = self.reduction(opts)
        return self.enqueue("all_reduce", tensors[0], tensors, lambda ranks: [total(ranks)])

    def broadcast(self, tensors, opts):
        root = opts.rootRank
        return self.enqueue("broadcast", tensors[0], tensors, lambda ranks: [ranks[root]])

    def allgather(self, outputs, tensors, opts=None):
        return self.enqueue("all_gather", tensors[0], outputs[0], list)

    def gather(self, outputs, tensors, opts):
        return self.enqueue("gather", tensors[0], outputs[0] if outputs else [], list)

    def _allgather_base(self, output, tensor, opts=None):
        return self.enqueue("_all_gather_base", tensor, [output], lambda it: [torch.cat(it)])

    def _reduce_scatter_base(self, output, tensor, opts=None):
        total, size, rank = self.reduction(opts), self.size(), self.rank()
        return self.enqueue(
            "_reduce_scatter_base", tensor, [output], lambda it: [total(it).chunk(size)[rank]]
        )

    all_gather_single, reduce_scatter_single = _allgather_base, _reduce_scatter_base

    def barrier(self, opts=None):
        done = self.enqueue("all_reduce_barrier", torch.zeros(1, device="cuda"), [], list)
        on_barrier()
        return done


on_barrier = wait_for_the_stream

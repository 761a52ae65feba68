"""Let a module that is written for FSDP2 run whole, under a strategy that has no device mesh.

Its `configure_model` shards over a mesh that lasts for that call, and the sharding is then undone.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from lightning.pytorch import LightningModule
from torch import distributed

from ..parallel.peers import without_gloos_greeting
from .compat.modules import replace_hook
from .compat.unwrapping import materialize, set_mesh, unshard


def lend_mesh(module: LightningModule) -> None:
    replace_hook(module, "configure_model", partial(_configure, module))


@contextmanager
def lending_mesh(module: LightningModule) -> Iterator[None]:
    """For a script's module, which the script may pickle afterwards."""
    lend_mesh(module)
    try:
        yield
    finally:
        del module.configure_model


def _configure(module: LightningModule) -> None:
    if module.device_mesh is not None:
        type(module).configure_model(module)
        return
    with _mesh() as mesh:
        set_mesh(module, mesh)
        type(module).configure_model(module)
        materialize(module, mesh.device_type)
        unshard(module)


@contextmanager
def _mesh() -> Iterator["distributed.device_mesh.DeviceMesh"]:
    from torch.distributed.device_mesh import init_device_mesh

    with ExitStack() as stack:
        with without_gloos_greeting():
            if not distributed.is_initialized():
                store = distributed.HashStore()
                distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
                stack.callback(distributed.destroy_process_group)
            device = "cuda" if distributed.get_backend() == "nccl" else "cpu"
            shape, names = (distributed.get_world_size(), 1), ("data_parallel", "tensor_parallel")
            mesh = init_device_mesh(device, shape, mesh_dim_names=names)
        yield mesh

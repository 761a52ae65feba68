"""The planner's input: what the user asked for."""

from dataclasses import dataclass

from ..config.config import Config
from ..config.script_words import split_script
from ..project import PACKAGE, python_module, shell_line


@dataclass(frozen=True)
class Request:
    """A field that is None was left to the planner."""

    strategy: str = "auto"
    accelerator: str = "auto"
    devices: int | None = None
    gpu_ids: tuple[int, ...] | None = None
    num_nodes: int | None = None
    num_workers: int | None = None
    threads: int | None = None
    in_memory: bool = False
    uses_loader: bool = True  # whether loader() will ask the plan for its workers
    sets_all_workers: bool = False  # even those of plain DataLoaders
    channels_last: bool = False
    splits_data: bool = True  # trainer.use_distributed_sampler
    batches_per_step: int | None = None
    accumulate: int = 1
    batch_size: int | None = None  # where the config has one
    sync_batchnorm: bool = False
    checks: str = "stop"
    start_method: str = "auto"  # of hogwild's workers
    replicas: bool | str = "auto"
    backend: str | None = None  # only a strategy node names one
    of_a_script: bool = False  # whose strategy the command line can only replace
    python: tuple[str, ...] = ("python",)  # how to type this interpreter
    arguments: tuple[str, ...] = ("train",)  # the command as typed

    @classmethod
    def of(cls, config: Config, in_memory: bool) -> "Request":
        """Read the request from a config, whose `trainer` keys need not be checked yet."""
        trainer = config.trainer
        devices = trainer.get("devices", "auto")
        if isinstance(devices, str) and "," in devices:
            devices = [int(index) for index in devices.split(",") if index.strip()]
        gpu_ids = tuple(devices) if isinstance(devices, list) else None
        strategy = trainer.get("strategy", "auto")
        workers = config.run.workers
        return cls(
            # What a node asks for is known only once it is built. Most are DDP's.
            strategy=strategy.lower() if isinstance(strategy, str) else "ddp",
            accelerator=str(trainer.get("accelerator", "auto")).lower(),
            devices=len(gpu_ids) if gpu_ids else _count(devices),
            gpu_ids=gpu_ids,
            num_nodes=trainer.get("num_nodes"),
            num_workers=_count(config.data.get("num_workers") if workers == "keep" else workers),
            sets_all_workers=workers != "keep",
            channels_last=config.run.channels_last,
            threads=_count(config.run.threads),
            in_memory=in_memory,
            splits_data=trainer.get("use_distributed_sampler") is not False,
            batches_per_step=config.run.batches_per_step,
            accumulate=_count(trainer.get("accumulate_grad_batches")) or 1,
            batch_size=_count(config.data.get("batch_size")),
            sync_batchnorm=trainer.get("sync_batchnorm") is True,
            checks=config.run.checks,
            start_method=config.hogwild.start_method,
            replicas=config.hogwild.replicas,
            of_a_script=bool(config.script),
            python=tuple(python_module(PACKAGE)[:1]),
            arguments=config.source.arguments,
        )

    @property
    def sets_workers(self) -> bool:
        """Whether the plan decides on the workers, rather than the user's own DataLoaders."""
        return self.uses_loader or self.in_memory or self.sets_all_workers

    def command(self, **changes: object) -> str:
        """Return the user's command with some of this request's fields changed."""
        sections = {"start_method": "hogwild", "replicas": "hogwild", "channels_last": "run"}
        changed = {f"{sections.get(k, 'trainer')}.{k}": value for k, value in changes.items()}
        if backend := changed.pop("trainer.backend", None):
            node = {"trainer.strategy.process_group_backend": backend}
            changed |= {"trainer.strategy": self.strategy} if self.of_a_script else node
        gone = tuple(f"{key}{end}" for key in changed for end in "=.")
        own = split_script(self.arguments)[0]
        kept = [word for word in own if not word.startswith(gone)]
        added = [f"{key}={value}" for key, value in changed.items()]
        return shell_line([*self.python, "-m", PACKAGE, *kept, *added, *self.arguments[len(own) :]])


def _count(value: object) -> int | None:
    return value if isinstance(value, int) and value >= 0 else None

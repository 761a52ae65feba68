"""Facts + request -> plan or refusal. Pure, and the home of the decisions that vary by OS."""

from dataclasses import replace
from typing import Any

from ..errors import Refusal
from .budget import budget
from .facts import Facts
from .gpu_builds import unusable_gpu
from .launchers import changed_command, follow_launcher, own_share, relaunched, way_to_more_cpus
from .plan import SELF_LAUNCHING, SHARDED, SINGLE, Plan
from .protection import repairs, safeguards, step
from .request import Request

Choice = tuple[Any, str]  # a decision and its reason


class _Impossible(Exception):
    """A reason, and the changes to the request that may get round it, best first."""

    def __init__(self, problem: str, *changes: dict[str, Any]) -> None:
        self.problem = problem
        self.changes = changes


def make_plan(facts: Facts, request: Request) -> Plan:
    facts, request = own_share(facts), follow_launcher(facts, request)
    try:
        return _plan(facts, request)
    except _Impossible as error:
        raise Refusal(error.problem, _working_command(facts, request, error)) from None


def _working_command(facts: Facts, request: Request, error: _Impossible) -> str:
    """Follow the refusals' own suggestions until one can be planned."""
    attempts: list[dict[str, Any]] = list(error.changes)
    for changes in attempts:  # grows while it is read; each step changes one more key
        if (problem := _obstacle(facts, request, changes)) is None:
            return changed_command(facts, request, changes)
        attempts += [changes | more for more in problem.changes if more.keys() - changes.keys()]
    plainest = {"strategy": "single", "devices": 1, "accelerator": "cpu", "num_nodes": 1}
    return changed_command(facts, request, plainest)


def _obstacle(facts: Facts, request: Request, changes: dict[str, Any]) -> _Impossible | None:
    changed = replace(request, **changes)
    if "strategy" in changes:  # a name replaces the whole node
        changed = replace(changed, backend=None)
    facts = relaunched(facts, changed)
    try:
        _choose(facts, replace(changed, gpu_ids=None) if "devices" in changes else changed)
    except _Impossible as error:
        return error
    return None


def _plan(facts: Facts, request: Request) -> Plan:
    choices = _choose(facts, request)
    accelerator, devices = choices["accelerator"][0], choices["devices"][0]
    loading, warnings = budget(facts, request, accelerator, devices, _fork_obstacle(facts))
    choices |= loading
    decided = {name: value for name, (value, _) in choices.items()}
    if facts.unusable_gpu:
        warnings.append(unusable_gpu(facts, request))
    wants_workers = request.sets_workers and not request.in_memory and request.num_workers is None
    if wants_workers and facts.cpus < 2 * devices and (option := way_to_more_cpus(facts.cluster)):
        problem = "with one CPU for each process, no loader worker fits."
        warnings.append(f"{problem} Ask for more with {option}.")
    if facts.gpus and accelerator == "cpu" and request.accelerator == "auto":
        changes: dict[str, Any] = {"strategy": "single", "devices": 1}
        several = facts.gpus * (request.num_nodes or 1) > 1
        if several and not _obstacle(facts, request, {"devices": facts.gpus}):
            changes = {"devices": facts.gpus}
        options = [changes, {"strategy": "hogwild"}] if devices > 1 else [changes]
        for changes in (each for each in options if not _obstacle(facts, request, each)):
            command = changed_command(facts, request, changes)
            warnings.append(f"the GPU stays idle. To use it: {command}")
    strategy, ranks = decided["strategy"], devices * decided["num_nodes"]
    gpu_ids = request.gpu_ids or (facts.gpu_ids[:devices] if accelerator == "cuda" else ())
    batches, why = step(request, strategy, ranks)
    return Plan(
        **decided,
        batches_per_step=batches,
        gpu_ids=list(gpu_ids) or None,
        environment=_environment(facts, decided),
        reasons={name: reason for name, (_, reason) in choices.items()} | {"batches_per_step": why},
        warnings=warnings,
        sets_workers=request.sets_workers,
        repairs=repairs(request, strategy, ranks),
        safeguards=safeguards(request, strategy, ranks, decided["backend"]),
    )


def _choose(facts: Facts, request: Request) -> dict[str, Choice]:
    _check_request(facts, request)
    accelerator = _accelerator(facts, request)
    devices = _devices(facts, request, accelerator[0])
    strategy = _strategy(facts, request, devices[0])
    return {
        "accelerator": accelerator,
        "strategy": strategy,
        "devices": devices,
        "num_nodes": (request.num_nodes or 1, "as launched"),
        "start_method": _start_method(facts, strategy[0], devices[0]),
        "backend": _backend(facts, request, strategy[0], accelerator[0]),
        "memory_format": _memory_format(request, accelerator[0]),
        "shared_memory_device": (None, "no weights are shared"),
        "replica_device": (None, "only hogwild has replicas"),
    } | (_hogwild(facts, request, accelerator[0]) if strategy[0] == "hogwild" else {})


def _hogwild(facts: Facts, request: Request, accelerator: str) -> dict[str, Choice]:
    if accelerator != "cpu":
        if request.replicas is False:
            problem = "GPU memory can't be shared safely, so on a GPU hogwild needs replicas."
            raise _Impossible(problem, {"replicas": "auto"})
        replica: Choice = accelerator, "each worker computes on its own copy of the weights"
    elif request.replicas is True:
        replica = "cpu", "as requested"
    else:
        replica = None, "workers compute on the shared weights themselves"

    obstacle = _fork_obstacle(facts)
    if request.start_method != "auto":
        method = request.start_method, "as requested"
    elif obstacle:
        method = "spawn", f"not fork(), {obstacle}"
    elif accelerator != "cpu" and not facts.notebook:
        method = "spawn", "building the model may use the GPU, after which a fork is unsafe"
    else:
        method = "fork", "safe while no GPU was used, and the fastest"
    if method[0] == "fork" and obstacle:
        raise _Impossible(f"hogwild can't use fork(), {obstacle}.", {"start_method": "auto"})
    if method[0] == "spawn" and facts.notebook:
        raise _Impossible(
            "hogwild would have to spawn its workers, which a notebook can't.",
            {"start_method": "auto"},
            {"strategy": "single", "devices": 1},
        )
    return {
        "start_method": method,
        "backend": ("gloo", "workers exchange only CPU tensors, and only when they meet"),
        "shared_memory_device": ("cpu", "only CPU memory crosses a process boundary"),
        "replica_device": replica,
    }


def _external(facts: Facts) -> str | None:
    return facts.cluster.launcher if facts.cluster and facts.cluster.starts_ranks else None


def _check_request(facts: Facts, request: Request) -> None:
    name = request.strategy
    if name == "dp":
        raise _Impossible(
            "strategy dp (DataParallel) drives all GPUs from one process, which is slower than "
            "ddp and can hang without a word. Lightning has removed it.",
            {"strategy": "ddp", "devices": request.devices or max(2, facts.gpus)},
            {"strategy": "auto"},
        )
    if name.startswith("deepspeed"):
        raise _Impossible(
            f"strategy {name} saves each checkpoint as a folder of shards. A run needs it as one "
            "file, to resume, test and export, so it would fail once it had trained.",
            {"strategy": "fsdp"},
            {"strategy": "ddp"},
        )
    if not name.startswith(("auto", "ddp", "hogwild", *SHARDED)) and name not in SINGLE:
        raise _Impossible(
            f"strategy {name} runs on none of CPU, CUDA and MPS.", {"strategy": "auto"}
        )
    if (request.num_nodes or 1) > 1 and name == "hogwild":
        raise _Impossible("hogwild shares memory, which several machines can't.", {"num_nodes": 1})
    if _external(facts) and name.startswith(SELF_LAUNCHING):
        raise _Impossible(
            f"the launcher has started the ranks already, which strategy {name} can't use.",
            {"strategy": "ddp"},
        )
    if name in SINGLE and (request.devices or 1) > 1:
        raise _Impossible(
            f"strategy {name} is one process, but devices is {request.devices}.",
            {"strategy": "ddp"},
            {"devices": 1},
        )


def _accelerator(facts: Facts, request: Request) -> Choice:
    gpu = "mps" if facts.os == "macos" else "cuda"
    wanted, ids = request.accelerator, request.gpu_ids
    cuda_only = request.strategy.startswith(SHARDED) and request.strategy != "fsdp2"
    if cuda_only and (wanted == "cpu" or not facts.gpus or facts.os in ("macos", "windows")):
        raise _Impossible(
            f"strategy {request.strategy} needs CUDA GPUs and NCCL, on Linux or WSL.",
            {"strategy": "ddp"},
        )
    if wanted == "cpu":
        if ids:
            raise _Impossible("on the CPU, devices is a count, not a list.", {"devices": len(ids)})
        return "cpu", "as requested"

    obstacle = _gpu_obstacle(facts, request, gpu)
    if obstacle is None:
        return gpu, f"{facts.gpus} usable GPU(s)" if wanted == "auto" else "as requested"
    if wanted == "auto" and not ids and not cuda_only:
        return "cpu", obstacle
    if facts.unusable_gpu:
        obstacle += f", because {unusable_gpu(facts, request)}"
    fixes: list[dict[str, Any]] = [{"accelerator": "cpu"}]
    if facts.gpus and wanted in ("auto", "gpu", gpu):
        fixes = [{"devices": facts.gpus}, {"strategy": "single", "devices": 1}, *fixes]
    elif facts.gpus:
        fixes = [{"accelerator": gpu}, *fixes]
    raise _Impossible(
        f"can't train on {'the GPU' if wanted == 'auto' else wanted}: {obstacle}", *fixes
    )


def _gpu_obstacle(facts: Facts, request: Request, gpu: str) -> str | None:
    ids = request.gpu_ids or ()
    if not facts.gpus:
        return "torch sees no usable GPU"
    if request.accelerator not in ("auto", "gpu", gpu):
        return f"this machine's GPU is {gpu}"
    if not set(ids) <= set(facts.usable_gpus):
        return f"devices must name GPUs among {facts.usable_gpus}"
    if request.strategy == "hogwild":  # its workers may share a GPU
        return None
    if len(set(ids)) < len(ids):
        return "devices names a GPU twice"
    if (request.devices or 1) > facts.gpus:
        return f"{request.devices} processes need a GPU each, and there are {facts.gpus}"
    if gpu == "mps" and request.strategy not in ("auto", *SINGLE):
        return f"Lightning can't run {request.strategy} on Apple's GPU"
    return None


def _devices(facts: Facts, request: Request, accelerator: str) -> Choice:
    if request.devices:
        return request.devices, "as requested"
    if request.strategy in SINGLE:
        return 1, "one process"
    if request.strategy == "auto" and facts.notebook:
        return 1, "a notebook gets one process unless it asks for more"
    if accelerator != "cpu" and (request.strategy != "hogwild" or facts.gpus >= 4):
        if facts.gpus > facts.cpus:
            return facts.cpus, "one process per CPU, as there are fewer CPUs than GPUs"
        return facts.gpus, "one process per GPU"
    if request.strategy == "auto":
        return 1, "one process can use all the CPUs"
    return min(facts.cpus, 4), f"one process per CPU, up to 4; there are {facts.cpus}"


def _strategy(facts: Facts, request: Request, devices: int) -> Choice:
    if request.strategy != "auto":
        return request.strategy, "as requested"
    if devices == 1 and not _external(facts):
        return "single", "one device"
    if facts.notebook:
        return "ddp_notebook", "several devices, and a notebook can only fork"
    return "ddp", "several devices"


def _fork_obstacle(facts: Facts) -> str | None:
    if facts.os == "windows":
        return "which Windows does not have"
    if facts.os == "macos":
        return "which crashes macOS's system libraries"
    if facts.accelerator_touched:
        return "which is unsafe now that this process has used a GPU"
    return None


def _start_method(facts: Facts, strategy: str, devices: int) -> Choice:
    if strategy in (*SINGLE, "hogwild"):  # hogwild's is chosen with its other settings
        return None, "one process"
    if launcher := _external(facts):
        return launcher, "it has started the ranks"
    alone = {"strategy": "single", "devices": 1}
    if strategy.startswith(("ddp_fork", "ddp_notebook")):
        if obstacle := _fork_obstacle(facts):
            problem = f"strategy {strategy} needs fork(), {obstacle}."
            raise _Impossible(problem, {"strategy": "ddp", "devices": devices}, alone)
        return "fork", "ranks are copies of this process, which has not used a GPU"
    if facts.notebook:
        problem = f"strategy {strategy} starts the program again, which a notebook can't."
        raise _Impossible(problem, {"strategy": "ddp_notebook"}, alone)
    if strategy.startswith("ddp_spawn"):
        return "spawn", "ranks are new interpreters that are sent the model"
    return "popen", "Lightning runs the program once per rank"


def _backend(facts: Facts, request: Request, strategy: str, accelerator: str) -> Choice:
    backend, reason = _best_backend(facts, strategy, accelerator)
    if request.backend is None or backend is None:
        return backend, reason
    if request.backend not in (backend, *(() if strategy.startswith(SHARDED) else ("gloo",))):
        problem = f"the ranks can't use the backend {request.backend}. Here it is {backend}"
        raise _Impossible(f"{problem}: {reason}.", {"backend": backend})
    return request.backend, "as requested"


def _best_backend(facts: Facts, strategy: str, accelerator: str) -> Choice:
    if strategy in SINGLE:
        return None, "one process"
    if accelerator != "cuda":
        return "gloo", "the ranks exchange CPU tensors"
    if facts.os == "windows":
        return "gloo", "Windows has no NCCL"
    return "nccl", "the fastest between CUDA GPUs"


def _memory_format(request: Request, accelerator: str) -> Choice:
    # In BatchNorm and pooling, depending on torch's and macOS's versions.
    harm = "channels_last can crash Apple's GPU, or give wrong gradients"
    if request.channels_last:
        if request.strategy.startswith(SHARDED):
            harm = "FSDP flattens the weights, so they can't be channels_last"
        elif accelerator != "mps":
            return "channels_last", "as requested"
        raise _Impossible(f"{harm}.", {"channels_last": False})
    if accelerator == "mps":
        return "contiguous", harm
    return None, "the model keeps its own layout"


def _environment(facts: Facts, decided: dict[str, Any]) -> dict[str, str]:
    environment = {"OMP_NUM_THREADS": str(decided["threads"])}
    if decided["accelerator"] == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = "-1"  # an empty value would unset it on Windows
    if decided["backend"] and facts.os == "windows":
        environment["USE_LIBUV"] = "0"  # Windows builds of torch may lack libuv
    if decided["backend"] and decided["num_nodes"] == 1:
        # On loopback, a host name that doesn't resolve (a Mac's .local) can't matter.
        if _external(facts) != "torchrun":
            environment["MASTER_ADDR"] = "127.0.0.1"
        if facts.os != "windows":
            environment["GLOO_SOCKET_IFNAME"] = "lo0" if facts.os == "macos" else "lo"
    return environment

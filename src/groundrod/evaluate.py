"""Test a finished run's checkpoint again, from nothing but its folder."""

from dataclasses import replace

from .runtime.assembly import TrainerBuilder
from .runtime.config.layers import Config
from .runtime.config.targets import check_targets, instantiate
from .runtime.errors import Refusal
from .runtime.parallel.ranks import prepare_process
from .runtime.planning.facts import gather
from .runtime.planning.rules import make_plan
from .runtime.project import short_path
from .runtime.runs.checkpoints import read_checkpoint, require_fit
from .runtime.runs.folder import RunFolder
from .train import has_test, request_of


def evaluate(folder: RunFolder, config: Config) -> dict[str, float]:
    """On one process, however the run trained, so that every sample counts exactly once."""
    if (path := folder.chosen_checkpoint()) is None:
        raise Refusal(f"{short_path(folder.path)} has no checkpoint to evaluate.")
    checkpoint = read_checkpoint(path)
    check_targets(config)
    request = request_of(config)
    first_gpu = request.gpu_ids[:1] if request.gpu_ids else None
    plan = make_plan(gather(), replace(request, strategy="single", devices=1, gpu_ids=first_gpu))
    prepare_process(plan, config.values["run"]["seed"])
    model = instantiate(config, "model", config.values["model"])
    data = instantiate(config, "data", config.values["data"] or None)
    if not has_test(model, data):
        raise Refusal("eval needs a test_step() on the module, and a test_dataloader().")
    require_fit(model, checkpoint, path)
    trainer = TrainerBuilder(config, plan).for_evaluation(folder)
    results = trainer.test(model, datamodule=data, ckpt_path=path, weights_only=True, verbose=False)
    return {name: value for result in results for name, value in result.items()}

"""eval, predict and export: use a trained model, from nothing but its run's folder."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

from lightning.pytorch.utilities.model_helpers import is_overridden

from ...adapter.checkpointing.reading import weights_only
from ...adapter.process_setup import prepare_process
from ...adapter.task import missing_hook
from ...common.config import trust
from ...common.config.config import Config
from ...common.errors import Refusal
from ...common.planning.plan import Plan
from ...common.planning.rules import make_plan
from ...common.project import short_path
from ...common.storage.run_folder import RunFolder
from ...entries.machine import gather_facts
from ...entries.placement import further_devices
from ...entries.planner import request_of
from ...entries.targets import check_targets
from ...entries.trainer_factory import TrainerFactory
from .example_inputs import CHECKED_BATCHES
from .export import write_program
from .handover import write_facts, write_pretrained, write_weights
from .input_files import FileBatches, input_files
from .onnx_export import require_onnx, write_onnx
from .prediction_table import prediction_table
from .predictions import Predictor
from .restoring import RestoredTask, chosen_checkpoint, place_for_an_export

_BATCH = 32
_USES = {
    "pt2": "torch.export.load({!r}).module()",
    "onnx": "onnxruntime.InferenceSession({!r})",
    "safetensors": "safetensors.torch.load_file({!r})",
}


class TrainedRun:
    """A run's task with its chosen checkpoint, on one process however the run trained."""

    def __init__(self, folder: RunFolder, config: Config, checkpoint: str | None = None) -> None:
        self._folder, self._config = folder, config
        self.checkpoint = chosen_checkpoint(folder, config, checkpoint)
        with redirect_stdout(sys.stderr):  # predict's output is CSV, whatever a task prints
            check_targets(config)
            self._plan = _plan_for_one_trainer(config)
            prepare_process(self._plan)
            self._restored = RestoredTask(folder, self.checkpoint, config)
        self._task = self._restored.task

    def evaluate(self) -> dict[str, float]:
        """Return the metrics on the test set, or else on the validation set."""
        task = self._task
        trainer = TrainerFactory(self._config, self._plan).for_evaluation(self._folder)
        loops = [trainer.test] if task.has_stage("test") else []
        loops += [trainer.validate] if task.has_stage("validation") else []
        safely = weights_only(self.checkpoint)
        for loop in loops:
            results = loop(task.model, None, self.checkpoint, False, task.data, weights_only=safely)
            if results:
                return {name: value for result in results for name, value in result.items()}
        raise Refusal("eval needs test_step() and test_dataloader(), or those for validation.")

    def predict(self, paths: Sequence[str], output: Path | None, batch_size: int | None) -> int:
        """Write predictions as CSV, and return how many files could not be read."""
        task, screen = self._task, sys.stdout
        batches = self._file_batches(paths, output, batch_size) if paths else None
        if not paths and not is_overridden("predict_dataloader", task.data or task.model):
            raise Refusal(
                "predict needs a file or folder to read, or a task with predict_dataloader()."
            )
        trainers = TrainerFactory(self._config, self._plan)
        with redirect_stdout(sys.stderr), prediction_table(output, screen) as table:
            names = self._folder.read_summary().class_names
            if batches is None:
                trainer = trainers.for_prediction(self._folder, whole=False)
                Predictor(task, names, table).from_loader(trainer, self.checkpoint)
            else:
                self._restored.load_weights()
                predictor = Predictor(task, names := names or task.class_names(), table)
                if task.hook("read_inputs"):
                    predictor.from_rows(trainers.for_prediction(self._folder, whole=True), batches)
                else:
                    if names is None and not is_overridden("predict_step", task.model):
                        hook = missing_hook("class_names", "to name classes, not raw outputs")
                        print(f"note: {hook}")
                    table.bar.total = len(batches.files)
                    task.model.to(self._plan.accelerator)
                    predictor.from_files(batches, further_devices(self._plan))
        failures = batches.failures if batches else 0
        if not table.rows and not failures:
            print("note: there is no row, as no sample gave an output.", file=sys.stderr)
        elif table.rows and output:
            print(f"wrote {table.rows:,} rows to {output}", file=sys.stderr)
        return failures

    def _file_batches(
        self, paths: Sequence[str], output: Path | None, size: int | None
    ) -> FileBatches:
        read_rows, read = self._task.hook("read_inputs"), self._task.hook("read_input")
        if not read_rows and not read:
            raise missing_hook("read_input", "to predict")
        files = input_files(paths, self._task.hook("input_suffixes"))
        if output and output.exists() and any(map(output.samefile, files)):
            raise Refusal(f"--output {output} is one of the files to predict.", "another name")
        if not read_rows:
            return FileBatches(files, lambda path: [read(path)], size or _BATCH, by_row=False)
        own = (self._config.data or self._config.model).get("batch_size")  # known to fit in memory
        size = size or (own if isinstance(own, int) and own > 0 else _BATCH)
        return FileBatches(files, read_rows, size, by_row=True)

    def export(self, suffix: str) -> str:
        """Return what to print."""
        if suffix == "onnx":
            require_onnx()
        self._restored.load_weights()
        task, example = self._task, self._task.hook("example_input_array")
        if example is None and suffix != "safetensors":
            raise missing_hook("example_input_array", "to export")
        path = place_for_an_export(self._folder, f"model.{suffix}")
        if suffix == "safetensors":
            facts = write_weights(task.model, path)
            lines = [f"{short_path(path)} has the weights of {self.checkpoint.name}."]
        else:
            write = write_onnx if suffix == "onnx" else write_program
            facts, sizes = {}, write(task.model, example, path)
            matches = f"{short_path(path)} matches {self.checkpoint.name}"
            lines = [f"{matches} on batches of {', '.join(map(str, CHECKED_BATCHES))}.", sizes]
        trust.remember_file(path)
        lines.append(f"To use it: {_USES[suffix].format(short_path(path))}")
        if facts or (task.data and task.data.state_dict()):
            lines += write_facts(self._folder, task, facts, self._config.secrets)
        lines += write_pretrained(self._folder, task, with_networks=suffix == "safetensors")
        return "\n".join(filter(None, lines))


def _plan_for_one_trainer(config: Config) -> Plan:
    """Further devices only help, and only if the command line asks for them."""
    # A strategy node may be for a machine that this one is not.
    alone = replace(config, trainer=config.trainer | {"strategy": "single"})
    facts, request = replace(gather_facts(), cluster=None), replace(request_of(alone), num_nodes=1)
    if not config.origins.on_command_line("trainer.devices"):
        request = replace(request, devices=1, gpu_ids=None)
    elif request.devices != 1:
        request = replace(request, strategy="ddp_spawn", start_method="auto", backend=None)
    typed = config.origins.on_command_line("trainer.accelerator")
    if not typed and request.accelerator != "cpu":  # it may have trained on another machine
        request = replace(request, accelerator="auto")
    return make_plan(facts, request)

"""eval, predict and export: use a trained model, from nothing but its run's folder."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

from .runtime import hooks
from .runtime.assembly import TrainerBuilder
from .runtime.config.layers import Config
from .runtime.config.targets import check_targets
from .runtime.errors import Refusal
from .runtime.parallel.ranks import prepare_process
from .runtime.planning.facts import gather
from .runtime.planning.rules import make_plan
from .runtime.project import short_path
from .runtime.results.exporting import write_program
from .runtime.results.predicting import input_files, write_predictions
from .runtime.runs.checkpoints import read_checkpoint, require_fit
from .runtime.runs.folder import RunFolder
from .train import build, has_stage, request_of


class Trained:
    """On one process, however the run trained."""

    def __init__(self, folder: RunFolder, config: Config) -> None:
        if (path := folder.chosen_checkpoint()) is None:
            raise Refusal(f"{short_path(folder.path)} has no checkpoint.")
        self.path, self._checkpoint = path, read_checkpoint(path)
        self._folder, self._config = folder, config
        with redirect_stdout(sys.stderr):  # predict's output is CSV, whatever a task prints
            check_targets(config)
            facts, request = replace(gather(), cluster=None), request_of(config)
            request = replace(request, strategy="single", devices=1, gpu_ids=None, num_nodes=1)
            typed = config.origins["trainer.accelerator"].where == "command line"
            if not typed and request.accelerator != "cpu":  # it may have trained elsewhere
                request = replace(request, accelerator="auto")
            self._plan = make_plan(facts, request)
            prepare_process(self._plan, config.values["run"]["seed"])
            self._model, self._data = build(config)
        require_fit(self._model, self._checkpoint, path)

    def evaluate(self) -> dict[str, float]:
        """On the test set, or else on the validation set."""
        model, data = self._model, self._data
        trainer = TrainerBuilder(self._config, self._plan).for_evaluation(self._folder)
        for stage, loop in (("test", trainer.test), ("validation", trainer.validate)):
            if has_stage(stage, model, data) and (
                results := loop(model, None, self.path, False, data, weights_only=True)
            ):
                return {name: value for result in results for name, value in result.items()}
        raise Refusal("eval needs test_step() and test_dataloader(), or those for validation.")

    def _load_weights(self) -> None:
        model, weights = self._model, self._checkpoint["state_dict"]
        model.configure_model()
        model.on_load_checkpoint(self._checkpoint)
        try:
            if len(weights) > len(model.state_dict()):
                model.setup("predict")
            model.load_state_dict(weights, strict=model.strict_loading)
        except RuntimeError as error:
            raise Refusal(
                f"the model can't take {short_path(self.path)} without a Trainer: {error}",
                "building its layers in __init__, configure_model() or on_load_checkpoint()",
            ) from None
        if self._data and (state := self._checkpoint.get(type(self._data).__qualname__)):
            self._data.load_state_dict(state)
        model.eval()

    def predict(self, paths: Sequence[str]) -> int:
        """Returns how many files could not be read."""
        owners, output = (self._data, self._model), sys.stdout
        if (read := hooks.find("read_input", *owners)) is None:
            raise hooks.missing("read_input", "to predict")
        files = input_files(paths, hooks.find("input_suffixes", *owners))
        with redirect_stdout(sys.stderr):
            self._load_weights()
            names = self._folder.read_summary().get("class_names") or hooks.class_names(*owners)
            if names is None:
                print(f"note: {hooks.missing('class_names', 'to name classes, not raw outputs')}")
            self._model.to(self._plan.accelerator)
            return write_predictions(self._model, read, names, files, output)

    def export(self) -> Path:
        self._load_weights()
        if (example := hooks.find("example_input_array", self._model, self._data)) is None:
            raise hooks.missing("example_input_array", "to export")
        write_program(self._model, example, path := self._folder.path / "model.pt2")
        return path

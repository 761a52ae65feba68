"""The modules that `check` is measured on, and what it must say of each."""

import ast
import json
from pathlib import Path

from warm import run_command

HERE = Path(__file__).resolve().parent
REHEARSALS = {
    "gpu": ("on a simulated accelerator", "on this machine's GPU"),
    "spawn": ("as Windows and macOS start processes",),
    "ranks": ("on two ranks",),
    "resume": ("stopped and resumed",),
    "learning": ("a look at learning",),
}
# The rehearsal that must find it, and words that the finding must have.
MISTAKES = {
    "reported_mistakes.EarlyDeviceFourier": ("gpu", "frequencies"),
    "reported_mistakes.HostHiddenState": ("gpu", "init_hidden"),
    "reported_mistakes.BlocksInAList": ("gpu", "blocks"),
    "reported_mistakes.MetricsInADict": ("gpu", "scores"),
    "reported_mistakes.NumpyAccuracy": ("gpu", "asarray"),
    "reported_mistakes.HardCodedCuda": ("gpu", "cuda"),
    "reported_mistakes.EyeOneHot": ("gpu", "eye"),
    "reported_mistakes.DeviceLengths": ("gpu", "lengths"),
    "reported_mistakes.HostGeneratorNoise": ("gpu", "generator"),
    "reported_mistakes.OpaqueBatch": ("gpu", "Bundle"),
    "reported_mistakes.LocalCollate": ("spawn", "clip_and_stack"),
    "reported_mistakes.OpenDatabase": ("spawn", "connection"),
    "reported_mistakes.ClosureHook": ("spawn", "cap_activations"),
    "reported_mistakes.PreloadedOnDevice": ("spawn", "worker"),
    "reported_mistakes.FirstBatchInit": ("ranks", "shift"),
    "reported_mistakes.RootOfZeroDistance": ("learning", "nan"),
    "reported_mistakes.ForgottenTemperature": ("learning", "log_temperature"),
    "reported_mistakes.RewrappedLoss": ("learning", "decoder"),
    "reported_mistakes.MisspeltMonitor": ("learning", "val_loss"),
    "further_mistakes.FirstGpu": ("gpu", "cuda:0"),
    "further_mistakes.LegacyNoise": ("gpu", "FloatTensor"),
    "further_mistakes.HostTotal": ("gpu", "total"),
    "further_mistakes.NumpyInTheTest": ("gpu", "numpy"),
    "further_mistakes.GlobalFromSetup": ("spawn", "NoneType"),
    "further_mistakes.BoundCollate": ("spawn", "bound method"),
    "further_mistakes.SplitTwice": ("ranks", "different data"),
    "further_mistakes.SplitByRank": ("ranks", "different data"),
    "further_mistakes.UnevenStream": ("ranks", "wait for each other"),
    "further_mistakes.GlobalCounter": ("ranks", "STEPS"),
    "further_mistakes.CountsByAnIterator": ("resume", "in no checkpoint"),
    "further_mistakes.NeverSteps": ("learning", "step()"),
}
# Mistakes under stock Lightning, which a resume here puts right.
REPAIRED = [
    "reported_mistakes.PenaltyRamp",
    "reported_mistakes.StatelessCallback",
    "reported_mistakes.PrivateScheduler",
    "reported_mistakes.UnsavedPrior",
]


def tasks_in(module):
    """Return each task's docstring by its path. The file is only parsed: ranks import it anew."""
    found = {}
    for node in ast.parse((HERE / f"{module}.py").read_bytes()).body:
        bases = [ast.unparse(it) for it in getattr(node, "bases", ())]
        if {"Base", "Classifier"}.intersection(bases):
            found[f"{module}.{node.name}"] = ast.get_docstring(node)
    return found


DESCRIPTIONS = tasks_in("reported_mistakes") | tasks_in("further_mistakes")
LOOK_ALIKES = tasks_in("reported_correct") | tasks_in("further_correct")
LOOK_ALIKES |= {name: DESCRIPTIONS.pop(name) for name in REPAIRED}


def check(target, *words):
    """Return the exit code and the JSON."""
    Path("task.yaml").write_text(f"model: {{_target_: {target}}}\nrun: {{monitor: val/loss}}\n")
    code, output = run_command("check", "task.yaml", "--json", *words, deadline=240)
    assert code in (0, 1), output
    return code, json.loads(output)


def catch(target, result):
    """Return the finding that names the mistake, or None."""
    rehearsal, words = MISTAKES[target]
    found = [it for it in result["findings"] if it["rehearsal"] in REHEARSALS[rehearsal]]
    return next((it for it in found if words.lower() in json.dumps(it).lower()), None)

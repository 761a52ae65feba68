"""Exit with an error unless a run has ended with the weights of an unbroken one on one process.

A resume, whose checkpoints at the stop are given too, must have trained on and have the same bits.

It runs in the projects' environment, since a checkpoint may hold a project's own classes.
"""

import sys
from pathlib import Path

import torch


def last_checkpoints(folder):
    return {
        path.relative_to(folder).as_posix(): torch.load(path, "cpu", weights_only=False)
        for path in folder.rglob("last.ckpt")
    }


def steps(checkpoints):
    return sum(it["global_step"] for it in checkpoints.values())


def equal(ours, theirs, tolerance):
    if not torch.is_tensor(ours):
        return bool(tolerance) or ours == theirs  # extra state may hold one rank's last values
    return ours.shape == theirs.shape and torch.allclose(ours, theirs, tolerance, tolerance)


def differences(unbroken, other, stopped=None):
    if not unbroken or unbroken.keys() != other.keys():
        yield f"this run has {sorted(other)}, and the unbroken one {sorted(unbroken)}"
    if steps(other) != steps(unbroken):
        yield f"this run took {steps(other)} steps, and the unbroken one {steps(unbroken)}"
    if stopped and steps(stopped) >= steps(unbroken):
        yield "the stop came after the last step, so nothing was resumed"
    for file in sorted(unbroken.keys() & other.keys()):
        expected, found = unbroken[file]["state_dict"], other[file]["state_dict"]
        for name in sorted(expected.keys() | found.keys()):
            in_both = name in expected and name in found
            if not (in_both and equal(expected[name], found[name], 0 if stopped else 1e-5)):
                yield f"{name} in {file} differs from the unbroken run's"


if __name__ == "__main__":
    for difference in differences(*(last_checkpoints(Path(it)) for it in sys.argv[1:])):
        sys.exit(f"error: {difference}")

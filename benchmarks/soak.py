"""Memory and open files over a run ten times the usual length: `soak.py [key=value ...]`."""

import sys
import tempfile
from pathlib import Path
from statistics import median

from measuring import footprints, start

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        words = [
            "-m",
            "groundrod",
            "train",
            "mnist_hogwild",
            "trainer.max_epochs=20",
            *sys.argv[1:],
        ]
        process, samples = start(words, Path(scratch)), []
        for sample in footprints(process, 2):
            if (
                "epoch 1/" in (output := Path(scratch, "output").read_text())
                and "20/20" not in output
            ):
                samples.append(sample)
        if process.returncode:
            sys.exit(output)
    size = len(samples) // 5
    for fifth in range(5):
        memory, files = zip(*samples[fifth * size : (fifth + 1) * size], strict=True)
        print(f"fifth {fifth + 1}: {median(memory):.0f} MB PSS, {median(files):.0f} open files")

"""The program that the supervisor starts: `train.main`, after quicker imports."""

import gc
import sys

# Importing Lightning makes a million objects that live to the end. Walking them slows the import,
# each full collection and the exit, and makes a forked rank copy their pages.
gc.disable()
from .train import main  # noqa: E402

gc.freeze()
gc.enable()

if __name__ == "__main__":
    sys.exit(main())

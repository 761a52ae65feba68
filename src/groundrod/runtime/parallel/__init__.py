"""Who computes which batch, with which random numbers. It needs torch, and no Trainer."""

import os
import sys

import torch

if sys.platform != "win32":
    # A fork must remake torch's thread pool. Left to autograd's threads, they race and may abort.
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(torch.get_num_threads()))

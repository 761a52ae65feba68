"""Independent streams of random numbers, for ranks, epochs and loader workers."""

import random

import numpy as np
import torch


def seed_stream(*identity: int) -> None:
    """Seed torch, NumPy and `random` with a stream that belongs to `identity` alone."""
    seeds = np.random.SeedSequence([part % 2**64 for part in identity]).generate_state(3)
    torch.manual_seed(int(seeds[0]))
    np.random.seed(seeds[1])
    random.seed(int(seeds[2]))

"""The kernels of SyncBatchNorm, which torch has only for GPUs. Its collectives stay torch's own."""

import torch
from torch.nn.parallel import DistributedDataParallel


def others(x):
    return [it for it in range(x.ndim) if it != 1]


def spread(values, x):
    return values.view(1, -1, *[1] * (x.ndim - 2))


def batch_norm_stats(x, eps):
    return x.mean(others(x)), (x.var(others(x), correction=0) + eps).rsqrt()


def batch_norm_gather_stats_with_counts(x, means, inverses, kept_mean, kept_var, rate, eps, counts):
    shares, rows = counts[:, None] / counts.sum(), counts.sum()
    mean = (shares * means).sum(0)
    variance = (shares * (inverses**-2 - eps + (means - mean).square())).sum(0)
    if kept_mean is not None:
        kept_mean.lerp_(mean, rate)
        kept_var.lerp_(variance * rows / (rows - 1), rate)
    return mean, (variance + eps).rsqrt()


def batch_norm_elemt(x, weight, bias, mean, inverse, eps):
    return (x - spread(mean, x)) * spread(inverse * weight, x) + spread(bias, x)


def batch_norm_backward_reduce(gradient, x, mean, inverse, weight, *wanted):
    total, centred = gradient.sum(others(x)), (gradient * (x - spread(mean, x))).sum(others(x))
    return total, centred, centred * inverse, total.clone()


def batch_norm_backward_elemt(gradient, x, mean, inverse, weight, total, centred, counts):
    rows = counts.sum()
    slope = (x - spread(mean, x)) * spread(inverse.square() * centred / rows, x)
    return (gradient - spread(total / rows, x) - slope) * spread(inverse * weight, x)


def install():
    for name, kernel in globals().items():
        if name.startswith("batch_norm_"):
            setattr(torch, name, kernel)
    DistributedDataParallel._passing_sync_batchnorm_handle = lambda self, module: None

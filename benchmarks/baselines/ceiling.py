"""Two bare loops of forward, backward and step on one fixed batch, with our network and tuning."""

import json
import time

import classic
import torch

from groundrod.tasks.mnist import Classic

STEPS = 1600


def work(_: int) -> float:
    net = Classic().net
    optimizer = classic.optimizer(net)
    images, labels = torch.randn(classic.BATCH, 1, 28, 28), torch.randint(10, [classic.BATCH])
    for step in range(-50, STEPS):
        if step == 0:
            began = time.perf_counter()
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(net(images), labels).backward()
        optimizer.step()
    return STEPS * classic.BATCH / (time.perf_counter() - began)


if __name__ == "__main__":
    torch.set_num_threads(1)
    with torch.multiprocessing.get_context("fork").Pool(2) as pool:
        print(json.dumps({"rate": sum(pool.map(work, range(2), chunksize=1))}))

"""Hogwild on torch.multiprocessing, each process making one pass: `DATA_ROOT DEVICE PROCESSES`.

On a GPU the weights are shared by CUDA IPC, which only Linux has.
"""

import json
import sys
import time
from multiprocessing.synchronize import Barrier

import classic
import torch
from torch.utils.data import DataLoader, Dataset


def work(model: torch.nn.Module, data: Dataset, device: str, seed: int, line: Barrier) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    optimizer = classic.optimizer(model)
    for step, (images, labels) in enumerate(DataLoader(data, classic.BATCH, shuffle=True)):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images.to(device)), labels.to(device)).backward()
        optimizer.step()
        if step == 0:  # the clock starts when all have warmed up
            line.wait()
    line.wait()


if __name__ == "__main__":
    torch.set_num_threads(1)
    root, device, count = sys.argv[1], sys.argv[2], int(sys.argv[3])
    model, data = classic.network().to(device).share_memory(), classic.digits(root, True)
    context = torch.multiprocessing.get_context("fork" if device == "cpu" else "spawn")
    line = context.Barrier(count + 1, timeout=600)
    for seed in range(count):
        context.Process(target=work, args=(model, data, device, seed, line)).start()
    line.wait()
    began = time.perf_counter()
    line.wait()
    rate = count * (len(data) - classic.BATCH) / (time.perf_counter() - began)
    model.eval()
    with torch.no_grad():
        batches = DataLoader(classic.digits(root, False), 1000)
        right = sum(int((model(x.to(device)).argmax(1).cpu() == y).sum()) for x, y in batches)
    print(json.dumps({"rate": rate, "accuracy": right / 10_000}))

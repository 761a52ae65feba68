"""Hogwild on torch.multiprocessing: each of two processes makes one pass: `DATA_ROOT`."""

import json
import sys
import time

import classic
import torch
from torch.utils.data import DataLoader, Dataset


def work(model: torch.nn.Module, data: Dataset, seed: int) -> None:
    torch.manual_seed(seed)
    optimizer = classic.optimizer(model)
    for images, labels in DataLoader(data, classic.BATCH, shuffle=True):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()


if __name__ == "__main__":
    torch.set_num_threads(1)
    model, data = classic.network().share_memory(), classic.digits(sys.argv[1], True)
    context = torch.multiprocessing.get_context("fork")
    workers = [context.Process(target=work, args=(model, data, seed)) for seed in range(2)]
    began = time.perf_counter()
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    rate = 2 * len(data) / (time.perf_counter() - began)
    model.eval()
    with torch.no_grad():
        batches = DataLoader(classic.digits(sys.argv[1], False), 1000)
        right = sum(int((model(images).argmax(1) == labels).sum()) for images, labels in batches)
    print(json.dumps({"rate": rate, "accuracy": right / 10_000}))

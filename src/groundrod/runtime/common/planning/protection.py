"""Which step, repairs and safeguards a run gets, in the words that its plan prints."""

from .request import Request


def step(request: Request, strategy: str, ranks: int) -> tuple[int, str]:
    """Return the batches of an optimizer step at a run's first launch, with the reason."""
    together = 1 if strategy == "hogwild" else ranks
    batches = request.batches_per_step or together * request.accumulate
    reason = f"{together} rank(s) x {request.accumulate} accumulated"
    reason = "as requested" if request.batches_per_step else reason
    if request.batch_size:
        reason += f", so {batches * request.batch_size} rows"
    if ranks > 1 and strategy == "hogwild":
        reason += "; each worker takes its own steps, so the run depends on their number"
    elif ranks > 1 and request.sync_batchnorm:
        reason += "; with sync_batchnorm the run depends on the number of devices"
    return batches, reason


def repairs(request: Request, strategy: str, ranks: int) -> list[str]:
    if ranks == 1:
        return []
    applies = {
        "each loader's batches are dealt to the ranks": request.splits_data,
        "metrics are pooled by name": True,
        "validation is split while its batches only log and update metrics": True,
        "lists, counters and buffers cover all ranks' batches": strategy != "hogwild",
        "gradients follow frozen and unused parameters": strategy.startswith("ddp"),
    }
    return [name for name, yes in applies.items() if yes]


def safeguards(request: Request, strategy: str, ranks: int, backend: str | None) -> list[str]:
    if request.checks == "off":
        return []
    applies = {
        "non-finite values": True,
        "a monitor that is not logged": True,
        "streams read twice": True,
        "state that only some ranks have": ranks > 1,
        "ranks with different data": ranks > 1 and request.splits_data,
        "a schedule for one device": ranks > 1 and strategy != "hogwild",
        "ranks that drift apart": ranks > 1 and strategy != "hogwild",
        "ranks that wait in different places": ranks > 1 and backend == "gloo",
    }
    return [name for name, yes in applies.items() if yes]

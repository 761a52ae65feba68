"""Which repairs and safeguards a run gets, in the words that its plan prints."""

from .request import Request


def repairs(request: Request, strategy: str, ranks: int) -> list[str]:
    if ranks == 1:
        return []
    applies = {
        "each sampler's batches are dealt to the ranks": request.splits_data,
        "metrics are pooled by name": True,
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
        "ranks that drift apart": ranks > 1 and strategy != "hogwild",
        "ranks that wait in different places": ranks > 1 and backend == "gloo",
    }
    return [name for name, yes in applies.items() if yes]

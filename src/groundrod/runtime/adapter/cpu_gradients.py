"""Average the gradients of CPU ranks, as a communication hook of DDP's."""

from typing import Any

from torch import Tensor, distributed
from torch.futures import Future

from ..parallel.shared_sums import shared_sums, type_of_sum


class CpuGradients:
    """Three or more are added in double precision, so that their order does not matter.

    DDP regroups the gradients after its first step, and so again in a resumed run.
    """

    def __init__(self, group: Any, on_one_machine: bool) -> None:
        """All ranks call this together."""
        self._group, self._ranks = group, distributed.get_world_size()
        wanted = on_one_machine and self._ranks > 1 and distributed.get_backend() == "gloo"
        self.shared = shared_sums(distributed.get_rank(), self._ranks) if wanted else None
        self._waiting: dict[int, tuple[Tensor, Future[Tensor]]] = {}

    @property
    def is_needed(self) -> bool:
        return self.shared is not None or self._ranks > 2

    def average(self, bucket: distributed.GradBucket) -> Future[Tensor]:
        """Wait only at the last bucket. Before it, another rank may be in a layer's collective."""
        values, mean = bucket.buffer(), Future[Tensor]()
        if self.shared and not values.is_sparse:
            self._waiting[bucket.index()] = values, mean
        else:
            wide = values.to(type_of_sum(values.dtype, self._ranks))
            summed = distributed.all_reduce(wide, group=self._group, async_op=True).get_future()
            mean = summed.then(lambda done: (done.value()[0] / self._ranks).to(values.dtype))
        if self.shared and bucket.is_last():
            waiting, self._waiting = self._waiting, {}
            for own, result in waiting.values():
                self.shared.add(own, self._ranks)
                result.set_result(own)
        return mean

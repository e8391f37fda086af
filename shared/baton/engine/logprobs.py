"""Log probabilities of chosen tokens and of their likeliest alternatives."""

from torch import Tensor

from baton.engine.staging import download
from baton.protocol.messages import Logprobs


class Scores:
    """On their way from the device. Read them once the step has ended."""

    def __init__(self, logprobs: Tensor, chosen: Tensor, alternatives: int) -> None:
        """It overwrites `logprobs`, since a copy of all the rows would be large."""
        top = logprobs.topk(min(alternatives, logprobs.shape[1]))
        picked = logprobs.gather(1, chosen.clamp(min=0).long()[:, None])[:, 0]
        ranks = logprobs.gt_(picked[:, None]).sum(1).int() + 1
        self._columns = [download(column) for column in (picked, top.indices, top.values, ranks)]

    def read(self) -> list[Logprobs]:
        columns = (column.tolist() for column in self._columns)
        return [Logprobs(*row) for row in zip(*columns, strict=True)]

"""What a worker's first rank tells the others. It stays inside one machine and one version."""

from msgspec import Raw, Struct

from baton.cache.layout import Arrangement
from baton.cache.tiers import Copy
from baton.engine.rank_runner import RunStep
from baton.engine.sizing import Sizes
from baton.options import EngineOptions, ModelOptions, WorkerOptions
from baton.parallel.rank import Rank
from baton.protocol.peers import Target


class LoadModel(Struct, tag=True):
    """Answered with Loaded."""

    rank: Rank
    model: ModelOptions
    engine: EngineOptions
    worker: WorkerOptions | None


class Allocate(Struct, tag=True):
    sizes: Sizes


class Join(Struct, tag=True):
    """Enter the process group, and warm up."""

    backend: str


class StartMover(Struct, tag=True):
    """Answered with why NIXL does not start, if it does not."""

    backend: str


class OpenInbound(Struct, tag=True):
    """Answered with the new agent's Target."""


class CloseInbound(Struct, tag=True):
    target: Target


class Forget(Struct, tag=True):
    target: Target


class Send(Struct, tag=True):
    """Answered once the rank's writes have ended, with the error if any."""

    target: Target
    pages: list[tuple[int, int]]
    slots: list[tuple[int, int]]


class Scatter(Struct, tag=True):
    pages: list[int]
    slot: int
    senders: Arrangement


class Digest(Struct, tag=True):
    pages: list[int]
    slot: int


class HoldAdapter(Struct, tag=True):
    """Answered once the rank has its share in host memory. Steps go on meanwhile."""

    folder: str
    digest: str


class DropAdapter(Struct, tag=True):
    digest: str


class OpenBlocks(Struct, tag=True):
    """Take the rank's share of the host tier. Answered with the descriptor of that memory."""

    count: int
    block_bytes: list[int]  # of each rank


class CopyBlocks(Struct, tag=True):
    """Answered once the copy has ended. Steps go on meanwhile."""

    copy: Copy
    loads: bool  # from host memory, or else to it


Command = (
    LoadModel
    | Allocate
    | Join
    | RunStep
    | StartMover
    | OpenInbound
    | CloseInbound
    | Forget
    | Send
    | Scatter
    | Digest
    | OpenBlocks
    | CopyBlocks
    | HoldAdapter
    | DropAdapter
)


class Result(Struct):
    number: int  # of the command
    value: Raw
    refusal: str | None = None  # a SetupError

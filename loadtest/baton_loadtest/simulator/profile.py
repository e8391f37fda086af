"""What `baton profile` measured of one model on one device. It keeps timings, not a fit to them."""

from pathlib import Path
from typing import Annotated, Literal, Self

import msgspec
from msgspec import Meta, Struct

from baton.cache.layout import CacheTensor
from baton.loading.speculation import MAX_DRAFTS
from baton.scheduler.step import Step
from baton_loadtest.files import find, read_json

VERSION = 1
SHIPPED = Path(__file__).parents[1] / "profiles"


class Work(Struct, array_like=True):
    """All that a step's time is taken to depend on."""

    rows: int = 0  # decodes
    context: int = 0  # tokens that they attend to
    chunks: int = 0
    tokens: int = 0  # of the chunks
    history: int = 0  # tokens before the chunks, which they attend to
    pairs: int = 0  # of a chunk's token and a token that it attends to
    drafts: int = 0  # in all the rows

    @classmethod
    def of(cls, step: Step) -> Self:
        work = cls(len(step.decodes), sum([decode.position for decode in step.decodes]))
        work.drafts = step.drafts
        for chunk in step.chunks:
            work.chunks += 1
            work.tokens += chunk.end - chunk.start
            work.history += chunk.start
            work.pairs += (chunk.end - chunk.start) * (chunk.start + chunk.end) // 2
        return work


class StepTime(Struct, array_like=True):
    work: Work
    seconds: float


class RequestTime(Struct, array_like=True):
    """To the first token, through an idle server."""

    prompt_tokens: int
    cached_tokens: int
    seconds: float


class Speculation(Struct):
    method: Literal["mtp", "ngram"]
    row_drafts: Annotated[int, Meta(ge=1, le=MAX_DRAFTS)]  # the most for a sequence
    step_drafts: Annotated[int, Meta(ge=1)]  # and for all of a step's


class Profile(Struct, kw_only=True):
    version: int = VERSION
    model: str
    device: str
    paged: tuple[CacheTensor, ...]
    slot: tuple[CacheTensor, ...]
    pages: int
    slots: int
    max_num_seqs: int
    max_num_batched_tokens: int
    max_model_len: int
    overlap: bool  # a step is planned while the one before runs
    steps: list[StepTime]  # each launched behind another
    lone_steps: list[StepTime]  # each on an idle engine, so with the host's time to launch it
    requests: list[RequestTime] = []
    speculation: Speculation | None = None
    drafted_steps: list[StepTime] = []  # apart, since a release that knows no drafts may read this

    def write(self, path: Path) -> None:
        """One timing to a line."""
        fields = []
        for name, value in msgspec.structs.asdict(self).items():
            text = msgspec.json.encode(value)
            if isinstance(value, list | tuple) and value:
                text = b"[\n  %b\n ]" % b",\n  ".join(map(msgspec.json.encode, value))
            fields.append(b' "%b": %b' % (name.encode(), text))
        path.write_bytes(b"{\n%b\n}\n" % b",\n".join(fields))


def read_profile(name: str) -> Profile:
    return read_json(find(name, SHIPPED, ".json"), Profile, VERSION)

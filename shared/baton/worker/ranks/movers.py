"""The movers of all a worker's ranks, as if they were one. Each rank writes its own heads."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from msgspec.structs import replace

from baton.cache.layout import Arrangement
from baton.engine.pools import Pools
from baton.handoff.fence import this_process
from baton.handoff.reslice import scatter
from baton.handoff.write import Write, after_all
from baton.protocol.peers import Target
from baton.worker.ranks import messages
from baton.worker.ranks.group import RankGroup


class GroupMovers:
    def __init__(self, pools: Pools, group: RankGroup) -> None:
        self.arrangement = pools.arrangement
        self._degree = group.rank.degree
        self.unequal = self.arrangement != pools.layout.implied_arrangement(self._degree)
        sizes = [pools.layout.shard(rank).page_bytes for rank in pools.rank.all()]
        self._speedup = sum(sizes) / max(sizes)
        self.process = this_process(follower.process.pid for follower in group.followers)
        self._pools = pools
        self._group = group
        assert group.mover
        self._own = group.mover
        self.close = self._own.close

    @property
    def bytes_per_s(self) -> float:
        """The first rank's, which stands for each. The rank with the most to write ends last."""
        return self._own.rate.per_second * self._speedup

    def write(self, write: Write) -> None:
        ended = after_all(self._degree, write.ended)
        command = messages.Send(write.target, write.pages, write.slots)
        for future in self._group.call(command, str | None):
            future.add_done_callback(lambda done: ended(done.result()))
        self._own.write(Write(write.target, write.pages, write.slots, ended))

    def forget(self, target: Target) -> None:
        self._group.tell(messages.Forget(target))
        self._own.forget(target)

    def open_inbound(self) -> Future[Target]:
        def join(_: object) -> None:
            try:
                first, *others = (future.result() for future in futures)
            except Exception as error:
                joined.set_exception(error)
            else:
                joined.set_result(replace(first, others=tuple(others)))

        joined: Future[Target] = Future()
        futures = [self._own.open_inbound(), *self._group.call(messages.OpenInbound(), Target)]
        _when_done(futures, after_all(self._degree, join))
        return joined

    def close_inbound(self, target: Target, closed: Callable[[], None]) -> None:
        ended = after_all(self._degree, lambda _: closed())
        pairs = zip(self._group.followers, target.others, strict=True)
        _when_done([rank.call(messages.CloseInbound(own)) for rank, own in pairs], ended)
        self._own.close_inbound(target, partial(ended, None))

    def receive(self, pages: list[int], slot: int, senders: Arrangement) -> None:
        if senders != self.arrangement:
            futures = self._group.call(messages.Scatter(pages, slot, senders))
            scatter(self._pools, pages, slot, senders)
            for future in futures:
                future.result()


def _when_done(futures: list[Future[Any]], each: Callable[[None], None]) -> None:
    for future in futures:
        future.add_done_callback(lambda _: each(None))

"""The routers that are connected to a worker, and the updates that each is sent."""

from collections.abc import Callable

from msgspec.structs import replace

from baton.protocol.adapters import AdapterReport
from baton.protocol.messages import Load, Output, Update
from baton.request_log import note
from baton.scheduler.scheduler import Scheduler
from baton.worker.adapters import AdapterKeeper

Send = Callable[[Update], None]


class RouterLinks:
    def __init__(self, scheduler: Scheduler, adapters: AdapterKeeper | None, load: Load) -> None:
        self.links: dict[str, Send] = {}
        self.load = load  # as last published
        self._scheduler = scheduler
        self._adapters = adapters
        self._tiers = scheduler.tiers.trees if scheduler.tiers else {}

    def add(self, router: str, send: Send) -> None:
        """Send it the whole cache. `publish` first, or it will hear of some checkpoints twice."""
        self.links[router] = send
        if self._adapters:
            self._adapters.router_joined(router)
        snapshot = self._scheduler.memory.tree.snapshot()
        tiers = {tier: tree.snapshot() for tier, tree in self._tiers.items()}
        send(Update(self.load, snapshot, adapters=self._adapter_news(router), tiers=tiers))

    def remove(self, router: str) -> None:
        del self.links[router]
        if self._adapters:
            self._adapters.router_left(router)

    def publish(self, load: Load) -> None:
        """Empty the scheduler's outbox, and tell every router what has changed."""
        scheduler = self._scheduler
        events = scheduler.memory.tree.take_events()
        tiers = {tier: tree.take_events() for tier, tree in self._tiers.items() if tree.events}
        updates = {
            router: Update(load, events, [], [], self._adapter_news(router), tiers)
            for router in self.links
        }
        for router, item in scheduler.outbox:
            if update := updates.get(router):
                if isinstance(item, Output):
                    update.outputs.append(item)
                    if item.finish:
                        note(item.request, f"finished: {item.finish}")
                else:
                    update.notices.append(item)
        scheduler.outbox.clear()
        # The step time moves a little on every step, which alone is not worth a message.
        news = events or tiers or replace(load, decode_step_s=self.load.decode_step_s) != self.load
        self.load = load
        for router, update in updates.items():
            if news or update.outputs or update.notices or update.adapters:
                self.links[router](update)

    def _adapter_news(self, router: str) -> AdapterReport | None:
        return self._adapters.news_for(router) if self._adapters else None

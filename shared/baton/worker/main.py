"""A worker's life: load, join the fleet, serve, drain."""

import gc
import logging
import os
import signal
import socket
import sys
import threading
import time
import uuid
from concurrent.futures import Future
from typing import Any

import torch
from msgspec.structs import replace

from baton.engine.calibration import calibrate
from baton.engine.loop import Engine
from baton.errors import SetupError
from baton.handoff.agent import backend_objection, nixl_available
from baton.loading.identity import identify
from baton.loading.source import ModelSource
from baton.options import EngineOptions, ModelOptions, WorkerOptions
from baton.protocol.connection import join_address
from baton.protocol.listener import listen
from baton.protocol.messages import FEATURES, Role, WorkerInfo
from baton.worker.hardware import Hardware
from baton.worker.locality import bind_to_device
from baton.worker.network import Network
from baton.worker.ranks.group import RankGroup
from baton.worker.worker import Worker

log = logging.getLogger(__name__)

RDMA_RETRY_S = 10.0
SWITCH_INTERVAL_S = 5e-4  # the other threads wait this long for the GIL, not the usual 5 ms


def run_worker(
    role: Role,
    model: ModelOptions,
    engine_options: EngineOptions,
    options: WorkerOptions,
    listener: socket.socket | None,
) -> None:
    """Returns once the worker has drained."""
    threading.excepthook = _end_with_thread
    for name in engine_options.adapters():
        if name in (options.served_model_name or (model.model,)):
            raise SetupError(f"--lora-modules: {name} is the model's own name, so choose another.")
    if options.offloads and not engine_options.enable_prefix_caching:
        raise SetupError(
            "--kv-offloading-size and --disk-cache-dir extend the prefix cache: "
            "leave out --no-enable-prefix-caching."
        )
    if options.redis:
        from baton.fleet import redis

        redis.connect(options.redis)  # which only checks the URL
    listener = listener or listen(options.host, options.port)
    address = _advertised(options, listener)
    network = Network(options)
    probes = None
    if options.http_port:
        from baton.worker.probes import Probes

        probes = Probes()
        http = listen(options.host, options.http_port, "--http-port")
        network.start(probes.serve(http)).add_done_callback(_end_if_failed)

    # Before this rank is bound, or the others would inherit its cores and ports as a choice.
    group = RankGroup(engine_options)
    while objection := bind_to_device(engine_options.device, options, Hardware()):
        problem = f"--require-rdma is set, but {objection}."
        if probes is None:
            raise SetupError(problem)
        # Unready and not dead: a port may yet come up, and the reason stays where it is looked for.
        if probes.delay != problem:
            log.error("Not ready: %s", problem)
        probes.delay = problem
        time.sleep(RDMA_RETRY_S)
    if probes:
        probes.delay = "loading"

    if role == "prefill":  # here too, so that it need not load a model to find out
        _check_handoffs(role, backend_objection(options.nixl_backend), options)
    source = group.fetch(model)
    with torch.inference_mode():
        engine = group.start_engine(source, options)
        calibrate(engine)
        objection = group.start_movers(engine.runner.pools, options.nixl_backend)
        _check_handoffs(role, objection, options)
        info = _describe(role, address, source, engine, group)
        info = replace(info, names=options.served_model_name)
        worker = Worker(engine, group, info, options, network)
        if worker.adapters:
            worker.adapters.load_flagged(engine_options.adapters().items())
        signal.signal(signal.SIGTERM, lambda *_: worker.post(worker.drain))
        sys.setswitchinterval(SWITCH_INTERVAL_S)
        gc.freeze()  # or a full collection walks all of torch, in the middle of a step
        network.serve(listener, worker)
        if probes:
            probes.worker = worker
        listing = None
        if options.redis:
            listing = network.start(redis.announce(options.redis, worker.info))
            listing.add_done_callback(_end_if_failed)
        log.info("Worker %s is ready at %s", worker.info.id, address)
        try:
            worker.run()
        finally:
            threading.excepthook = threading.__excepthook__  # no thread is needed any more
            worker.close()
            group.close()
    if listing:
        listing.cancel()
    network.close()
    if worker.wants_restart:
        sys.exit("Too much of the worker's memory was in quarantine, and only a restart frees it.")


def _check_handoffs(role: Role, objection: str | None, options: WorkerOptions) -> None:
    """A decode worker can serve alone, without NIXL."""
    if objection and role == "prefill":
        raise SetupError(f"A prefill worker must hand off, but {objection}, or use --prefill 0.")
    if objection and options.require_rdma:
        raise SetupError(f"--require-rdma is set, but {objection}.")
    if objection and nixl_available():
        log.warning("This worker will serve without handoffs, since %s.", objection)


def _end_with_thread(raised: threading.ExceptHookArgs) -> None:
    _end(f"its thread {raised.thread and raised.thread.name}", raised.exc_value)


def _end_if_failed(task: Future[Any]) -> None:
    if not task.cancelled() and task.exception():
        _end("a task of its network thread", task.exception())


def _end(what: str, error: BaseException | None) -> None:
    """At once, since the other threads may be waiting for the one that failed."""
    log.critical("The worker ends, because %s failed: %r", what, error, exc_info=error)
    os._exit(1)


def _describe(
    role: Role, address: str, source: ModelSource, engine: Engine, group: RankGroup
) -> WorkerInfo:
    runner, memory = engine.runner, engine.scheduler.memory
    layout = memory.layout
    return WorkerInfo(
        id=f"{role}-{uuid.uuid4().hex[:12]}",
        role=role,
        pid=os.getpid(),
        address=address,
        fingerprint={
            "revision": source.revision,
            "dtype": str(runner.model.dtype).removeprefix("torch."),
            "page_size": str(layout.page_tokens),
            "layout": runner.model.layout_without_head.describe(),
        }
        # A checkpoint's own is in its revision. Workers without any pair with earlier releases'.
        | ({"quantization": source.rounding.method} if source.rounding else {}),
        max_model_len=runner.sizes.max_model_len,
        max_num_seqs=runner.sizes.seats,
        page_tokens=layout.page_tokens,
        page_bytes=layout.page_bytes,
        slot_bytes=layout.slot_bytes,
        prefix_caching=memory.caching,
        can_hand_off=group.mover is not None,
        model=source.options.model,
        identity=identify(source),
        features=FEATURES,
        can_switch=True,
        can_reset=True,
        draft_head=layout.describe() if runner.model.draft_head else "",
        weight_bytes=group.weight_bytes,
    )


def _advertised(options: WorkerOptions, listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    if options.advertise_host is None and host in ("0.0.0.0", "::"):
        raise SetupError(f"No one can reach a worker at {host}: set --advertise-host.")
    return join_address(options.advertise_host or host, port)

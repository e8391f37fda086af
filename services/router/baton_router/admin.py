"""The routes for operators. The API's guard decides who may call those under /admin."""

from typing import Any

from fastapi import APIRouter, HTTPException, Response
from fastapi.responses import JSONResponse
from msgspec.structs import asdict
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from baton_router.dispatch import Dispatcher
from baton_router.fleet import Fleet, WorkerView
from baton_router.metrics import state_of


def routes(dispatcher: Dispatcher) -> APIRouter:
    # Each is `async`, or FastAPI would run it on a thread while the loop changes the fleet.
    router = APIRouter()

    @router.get("/admin/workers")
    async def list_workers() -> Response:
        workers = dispatcher.workers.values()
        return JSONResponse([_describe(dispatcher.fleet, worker.view) for worker in workers])

    @router.post("/admin/workers/{worker_id}/drain")
    async def drain_worker(worker_id: str) -> Response:
        worker = dispatcher.workers.get(worker_id)
        if worker is None:
            raise HTTPException(404, f"There is no worker {worker_id!r}: see /admin/workers.")
        dispatcher.drain_worker(worker)
        return JSONResponse(_describe(dispatcher.fleet, worker.view))

    @router.get("/metrics")
    async def metrics() -> Response:
        text = generate_latest(dispatcher.metrics.registry)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    return router


def _describe(fleet: Fleet, view: WorkerView) -> dict[str, Any]:
    load = asdict(view.load)
    return {
        "id": view.id,
        "role": view.info.role,
        "pid": view.info.pid,
        "address": view.info.address,
        "model": view.info.model or None,
        "weight_bytes": view.info.weight_bytes or None,
        "state": state_of(view),
        "unused_reason": fleet.why_unused(view),
        **load,
        "draining": view.draining,
        "pages": asdict(load["pages"]),
        "slots": asdict(load["slots"]),
        "fingerprint": view.info.fingerprint,
    }

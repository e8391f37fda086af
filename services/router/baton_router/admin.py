"""The routes for operators. The API's guard decides who may call those under /admin."""

from typing import Any

from fastapi import APIRouter, HTTPException, Response
from fastapi.responses import JSONResponse
from msgspec.structs import asdict
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from baton_router.dispatch import Dispatcher
from baton_router.metrics import state_of
from baton_router.models import Models
from baton_router.sequence import RemoteWorker


def routes(models: Models) -> APIRouter:
    # Each is `async`, or FastAPI would run it on a thread while the loop changes the fleet.
    router = APIRouter()

    @router.get("/admin/workers")
    async def list_workers() -> Response:
        return JSONResponse([_describe(*each) for each in models.workers()])

    @router.post("/admin/workers/{worker_id}/drain")
    async def drain_worker(worker_id: str) -> Response:
        dispatcher, worker = _find(models, worker_id)
        dispatcher.drain_worker(worker)
        return JSONResponse(_describe(dispatcher, worker))

    @router.get("/metrics")
    async def metrics() -> Response:
        text = generate_latest(models.registry)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    return router


def _find(models: Models, worker_id: str) -> tuple[Dispatcher, RemoteWorker]:
    if found := models.find(worker_id):
        return found
    raise HTTPException(404, f"There is no worker {worker_id!r}: see /admin/workers.")


def _describe(dispatcher: Dispatcher, worker: RemoteWorker) -> dict[str, Any]:
    view = worker.view
    load = asdict(view.load)
    return {
        "id": view.id,
        "role": view.info.role,
        "pid": view.info.pid,
        "address": view.info.address,
        "model": view.info.model or None,
        "served_model_name": None if view.foreign else dispatcher.name,
        "weight_bytes": view.info.weight_bytes or None,
        "state": state_of(view),
        "unused_reason": dispatcher.fleet.why_unused(view),
        **load,
        "draining": view.draining,
        "pages": asdict(load["pages"]),
        "slots": asdict(load["slots"]),
        "fingerprint": view.info.fingerprint,
    }

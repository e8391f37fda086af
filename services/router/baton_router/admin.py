"""The routes for operators. The API's guard decides who may call them."""

import asyncio
from collections.abc import Awaitable
from typing import Annotated, Any, TypeVar

import msgspec
from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from msgspec import Meta, Struct
from msgspec.structs import asdict
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from baton.protocol.messages import Role
from baton_router.dispatch import Dispatcher
from baton_router.generation import GenerationError
from baton_router.metrics import state_of
from baton_router.models import Models
from baton_router.scaling import CannotChange, Scaler
from baton_router.sequence import RemoteWorker

T = TypeVar("T")

MOST_WORKERS = 1024
MOST_BODY_BYTES = 2**16


class SwitchRequest(Struct, forbid_unknown_fields=True):
    role: Role


class ScaleRequest(Struct, forbid_unknown_fields=True):
    model: str | None = None
    prefill: Annotated[int, Meta(ge=0, le=MOST_WORKERS)] | None = None
    decode: Annotated[int, Meta(ge=1, le=MOST_WORKERS)] | None = None


class UnloadAdapterRequest(Struct, kw_only=True):
    lora_name: Annotated[str, Meta(min_length=1, max_length=256, pattern=r"\A[^\x00-\x1f]*\Z")]
    model: str | None = None


class LoadAdapterRequest(UnloadAdapterRequest, kw_only=True):
    lora_path: Annotated[str, Meta(min_length=1, max_length=4096)]
    load_inplace: bool = False


def routes(models: Models) -> APIRouter:
    # Each is `async`, or FastAPI would run it on a thread while the loop changes the fleet.
    router = APIRouter()
    scalers = {each: Scaler(each, models.launcher) for each in models.dispatchers}

    @router.get("/admin/workers")
    async def list_workers() -> Response:
        return JSONResponse([_describe(*each) for each in models.workers()])

    @router.post("/admin/workers/{worker_id}/drain")
    async def drain_worker(worker_id: str) -> Response:
        dispatcher, worker = _find(models, worker_id)
        dispatcher.drain_worker(worker)
        return JSONResponse(_describe(dispatcher, worker))

    @router.post("/admin/workers/{worker_id}/switch")
    async def switch_worker(worker_id: str, request: Request) -> Response:
        body = await _read(request, SwitchRequest)
        dispatcher, worker = _find(models, worker_id)
        try:
            worker = await scalers[dispatcher].switch(worker, body.role)
        except CannotChange as refusal:
            raise HTTPException(409, str(refusal)) from None
        return JSONResponse(_describe(dispatcher, worker))

    @router.post("/admin/scale")
    async def scale(request: Request) -> Response:
        body = await _read(request, ScaleRequest)
        dispatcher = _named(models, body.model)
        sizes: dict[Role, int | None] = {"prefill": body.prefill, "decode": body.decode}
        try:
            await scalers[dispatcher].scale({k: n for k, n in sizes.items() if n is not None})
        except CannotChange as refusal:
            raise HTTPException(409, str(refusal)) from None
        own = (worker for worker in dispatcher.workers.values() if not worker.view.foreign)
        return JSONResponse([_describe(dispatcher, worker) for worker in own])

    @router.post("/v1/load_lora_adapter")
    async def load_lora_adapter(request: Request) -> Response:
        body = await _read(request, LoadAdapterRequest)
        name, dispatcher = body.lora_name, _owner(models, body)
        for each in models.dispatchers:
            if name in each.names or (each is not dispatcher and name in each.named_adapters):
                what = "a model's name" if name in each.names else f"an adapter of {each.name}"
                raise HTTPException(400, f"lora_name: `{name}` is {what}: choose another.")
        await _answered(dispatcher.adapters.load(name, body.lora_path, body.load_inplace))
        return PlainTextResponse(f"Success: LoRA adapter '{name}' added successfully.")

    @router.post("/v1/unload_lora_adapter")
    async def unload_lora_adapter(request: Request) -> Response:
        body = await _read(request, UnloadAdapterRequest)
        await _answered(_owner(models, body).adapters.unload(body.lora_name))
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' removed successfully.")

    @router.post("/reset_prefix_cache")
    async def reset_prefix_cache() -> Response:
        own = [(each, worker) for each, worker in models.workers() if not worker.view.foreign]
        problems = await asyncio.gather(*(each.resets.reset(worker) for each, worker in own))
        failures = [
            f"Worker {worker.view.id} may still have prefixes, since {problem}."
            for (_, worker), problem in zip(own, problems, strict=True)
            if problem
        ]
        if failures:
            raise HTTPException(409, " ".join(failures))
        return JSONResponse({"success": True})

    @router.get("/metrics")
    async def metrics() -> Response:
        text = generate_latest(models.registry)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    return router


async def _read(request: Request, kind: type[T]) -> T:
    data = b""
    async for chunk in request.stream():
        if len(data := data + chunk) > MOST_BODY_BYTES:
            raise HTTPException(413, f"The body is over the limit of {MOST_BODY_BYTES} bytes.")
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise HTTPException(400, f"The body is not valid: {error}.") from None


def _find(models: Models, worker_id: str) -> tuple[Dispatcher, RemoteWorker]:
    if found := models.find(worker_id):
        return found
    raise HTTPException(404, f"There is no worker {worker_id!r}: see /admin/workers.")


def _named(models: Models, name: str | None) -> Dispatcher:
    found = [each for each in models.dispatchers if name is None or name in each.names]
    if len(found) != 1:
        names = ", ".join(each.name for each in models.dispatchers)
        raise HTTPException(400 if found else 404, f"model: name one of {names}.")
    return found[0]


def _owner(models: Models, body: UnloadAdapterRequest) -> Dispatcher:
    """Only an adapter that is loaded for the first time needs its model named."""
    if body.model is None:
        having = (each for each in models.dispatchers if body.lora_name in each.named_adapters)
        if owner := next(having, None):
            return owner
        if not isinstance(body, LoadAdapterRequest):
            return models.dispatchers[0]  # which says that it has none
    return _named(models, body.model)


async def _answered(change: Awaitable[None]) -> None:
    try:
        await change
    except GenerationError as refusal:
        raise HTTPException(refusal.status, str(refusal)) from None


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
        "adapters": dispatcher.adapters.on(worker),
        "state": state_of(view),
        "unused_reason": dispatcher.fleet.why_unused(view),
        **load,
        "draining": view.draining,
        "pages": asdict(load["pages"]),
        "slots": asdict(load["slots"]),
        "tiers": {tier: asdict(each) for tier, each in view.load.tiers.items()},
        "fingerprint": view.info.pairing,
    }

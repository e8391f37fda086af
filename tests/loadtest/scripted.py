"""An OpenAI-compatible server whose streams are whatever a test says."""

import asyncio
import contextlib
import json
import threading

from aiohttp import web


def text(piece="x", finish=None, **fields):
    return {"choices": [{"index": 0, "text": piece, "finish_reason": finish, **fields}]}


def delta(finish=None, **fields):
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": finish}]}


def usage(output, prompt=10, cached=None):
    counts = {"prompt_tokens": prompt, "completion_tokens": output}
    if cached is not None:
        counts["prompt_tokens_details"] = {"cached_tokens": cached}
    return {"choices": [], "usage": counts}


async def prompt_reply(body):
    yield text(finish="length")
    yield usage(body["max_tokens"])


class Scripted:
    """`script(body)` yields events, raw bytes, seconds to wait, "cut" to hang up, or a status."""

    def __init__(self, script):
        self.script = script
        self.bodies = []
        self.keys = set()
        self.streams = self.most_streams = 0

    async def models(self, request):
        return web.json_response({"data": [{"id": "scripted"}]})

    async def complete(self, request):
        self.bodies.append(body := await request.json())
        self.keys.add(request.headers.get("authorization"))
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        self.streams += 1
        self.most_streams = max(self.most_streams, self.streams)
        try:
            async for item in self.script(body):
                if isinstance(item, int):
                    return web.json_response({"error": {"message": "too busy"}}, status=item)
                await response.prepare(request)
                if isinstance(item, float):
                    await asyncio.sleep(item)
                elif isinstance(item, bytes):
                    await response.write(item)
                elif item == "cut":
                    request.transport.close()
                    return response
                else:
                    await response.write(f"data: {json.dumps(item)}\r\n\r\n".encode())
            await response.prepare(request)
            await response.write(b"data: [DONE]\n\n")
            return response
        finally:
            self.streams -= 1


@contextlib.contextmanager
def scripted(script=prompt_reply):
    server, app = Scripted(script), web.Application(client_max_size=1 << 26)
    app.router.add_get("/v1/models", server.models)
    app.router.add_post("/v1/completions", server.complete)
    app.router.add_post("/v1/chat/completions", server.complete)
    loop, runner = asyncio.new_event_loop(), web.AppRunner(app, shutdown_timeout=0.1)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start())
    server.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield server
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()

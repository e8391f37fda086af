"""Writes what a request refers to into its `input`, and lists a stored request's items.

So each record holds its whole chat, and a loop goes on though its earlier responses are gone.
Items stay as JSON text throughout: building them would hold the GIL for as long as the chat is.
"""

import re
from functools import partial
from typing import Annotated, Any, Literal

from msgspec import Meta, Raw, Struct, json

from baton_router.api.errors import ApiError
from baton_router.api.exchange import Exchange, encode
from baton_router.api.options import ApiOptions
from baton_router.api.responses_request import ResponsesRequest
from baton_router.api.stored.records import Head, Records

NOT_STORED = "It was not stored, has expired or been deleted, or belongs to another API key."

# An output item's id is its response's, with its own prefix and its index.
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})[0-9a-f]{2,8}")


class Incomplete(Exception):
    """The request cannot be prepared until `complete` has fetched what it refers to."""

    def __init__(self, previous: str | None, references: dict[int, str]) -> None:
        self.previous = previous
        self.references = references  # items' ids, by their places in `input`


class Page(Struct, kw_only=True):
    after: str | None = None
    limit: Annotated[int, Meta(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


class _Request(Struct):
    input: str | list[Raw]

    @property
    def items(self) -> list[Raw]:
        if isinstance(self.input, str):
            return [Raw(encode({"role": "user", "content": self.input}))]
        return self.input


class _Item(Struct):
    id: Any = None


def require_complete(body: ResponsesRequest) -> None:
    items = enumerate(() if isinstance(body.input, str) else body.input)
    references = {index: item.id or "" for index, item in items if item.is_reference}
    if references or body.previous_response_id:
        raise Incomplete(body.previous_response_id, references)


async def complete(
    lacks: Incomplete, exchange: Exchange, records: Records, options: ApiOptions
) -> bytes:
    """The request's body, with the whole chat in it."""
    before = await _chat_of(lacks.previous, exchange, records) if lacks.previous else []
    known: dict[str, Raw] = {}
    for index, item_id in lacks.references.items():
        if item_id not in known and (parts := _ITEM_ID.fullmatch(item_id)):
            known |= await _output_of(f"resp_{parts[1]}", exchange, records)
        if item_id not in known:
            problem = f"no response has an item `{item_id[:100]}`. {NOT_STORED}"
            raise ApiError(f"input[{index}].id", problem, 404)
    referred = {index: known[item_id] for index, item_id in lacks.references.items()}

    size = len(exchange.body) + sum(map(len, [*before, *referred.values()]))
    if size > options.max_body_bytes:
        problem = f"with what it refers to, the body is over {options.max_body_bytes} bytes"
        raise ApiError("input", f"{problem} (--max-body-bytes).", 413)
    exchange.hold(size)
    return await records.work(size, partial(_rewrite, exchange.body, before, referred))


async def _chat_of(response_id: str, exchange: Exchange, records: Records) -> list[Raw]:
    param = "previous_response_id"
    response = await records.load(exchange, response_id, "response", renew=True)
    request = response and await records.load(exchange, response_id, "request")
    if not (response and request):
        problem = f"`{response_id}` is not found. {NOT_STORED}"
        raise ApiError(param, problem, code="previous_response_not_found")
    ended = await records.head(response)
    if ended.status in ("queued", "in_progress"):
        raise ApiError(param, f"`{response_id}` is still running: wait for it, or cancel it.")
    asked = await records.work(len(request), partial(json.decode, request, type=_Request))
    return asked.items + ended.output


async def _output_of(response_id: str, exchange: Exchange, records: Records) -> dict[str, Raw]:
    response = await records.load(exchange, response_id, "response", renew=True)
    if response is None:
        return {}

    def by_id() -> dict[str, Raw]:
        output = json.decode(response, type=Head).output
        return {json.decode(item, type=_Item).id: item.copy() for item in output}

    return await records.work(len(response), by_id)


def _rewrite(request: bytes, before: list[Raw], referred: dict[int, Raw]) -> bytes:
    own = json.decode(request, type=_Request).items
    items = before + [referred.get(index, item) for index, item in enumerate(own)]
    return encode(json.decode(request, type=dict[str, Raw]) | {"input": items})


def list_items(request: bytes, response_id: str, page: Page) -> bytes:
    """The reply of the route `input_items`."""
    items: dict[str, Raw] = {}
    for index, item in enumerate(json.decode(request, type=_Request).items):
        # Pages are found by id, and some clients give all their items the same one.
        given = json.decode(item, type=_Item).id
        is_usable = given and isinstance(given, str) and given not in items
        items[given if is_usable else f"item_{response_id[-32:]}_{index}"] = item
    ids = list(items if page.order == "asc" else reversed(items))
    if page.after is not None:
        if page.after not in items:
            raise ApiError("after", f"the response has no input item `{page.after[:100]}`.")
        del ids[: ids.index(page.after) + 1]
    data = [_spelled_out(json.decode(items[id])) | {"id": id} for id in ids[: page.limit]]
    first, last = (data[0]["id"], data[-1]["id"]) if data else ("", "")
    ends = {"first_id": first, "last_id": last, "has_more": len(ids) > page.limit}
    return encode({"object": "list", "data": data} | ends)


def _spelled_out(item: dict[str, Any]) -> dict[str, Any]:
    """A request may abbreviate an item, and a reply may not."""
    given = {name: value for name, value in item.items() if value is not None}
    item = {"type": "message", "status": "completed"} | given
    if item["type"] == "message":
        content = item.get("content", [])
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        item["content"] = [_part(part, item.get("role")) for part in parts]
    return item


def _part(part: dict[str, Any], role: str | None) -> dict[str, Any]:
    if part["type"] == "input_image":
        return {"detail": "auto"} | part
    if part["type"] not in ("text", "input_text", "output_text"):
        return part
    if role == "assistant":
        return {"annotations": []} | part | {"type": "output_text"}
    return part | {"type": "input_text"}

"""`baton chat`: talks to a running server from the terminal."""

from __future__ import annotations

import contextlib
import json
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from baton.errors import SetupError

if TYPE_CHECKING:
    import httpx

    from baton_launcher.client import RouterClient


def chat(
    url: Annotated[str, typer.Option(help="The server's address.")] = "http://127.0.0.1:8000",
    api_key: Annotated[
        str | None,
        typer.Option(envvar=["BATON_API_KEY", "OPENAI_API_KEY"], help="The server's key."),
    ] = None,
    model_name: Annotated[str | None, typer.Option(help="Default: the served model.")] = None,
    system_prompt: Annotated[str | None, typer.Option(help="A system message.")] = None,
    quick: Annotated[
        str | None, typer.Option("--quick", "-q", help="Send this one message, and exit.")
    ] = None,
    temperature: Annotated[float | None, typer.Option(help="Default: the model's.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="Most tokens in a reply.")] = None,
) -> None:
    """Chat with a running server. Ctrl-C stops a reply, /clear starts anew, Ctrl-D exits."""
    # Here, because every other command would pay for httpx at its start.
    from baton_launcher.client import RouterClient

    opening = [{"role": "system", "content": system_prompt}] if system_prompt else []
    with contextlib.closing(RouterClient(url, api_key)) as client:
        model = model_name or client.call("/v1/models")["data"][0]["id"]
        fields = {"model": model, "temperature": temperature, "max_tokens": max_tokens}
        if quick is None:
            _converse(client, fields, opening)
        else:
            _reply(client, fields, [*opening, {"role": "user", "content": quick}])


def _converse(client: RouterClient, fields: dict[str, Any], opening: list[Any]) -> None:
    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives `input` line editing and history)
        typer.secho(f"Chatting with {fields['model']}. Ctrl-D exits.", dim=True, err=True)
    messages = opening
    while True:
        try:
            line = input("> " if interactive else "").strip()
        except (EOFError, KeyboardInterrupt):
            return
        if line == "/clear":
            messages = opening
        elif line:
            asked = [*messages, {"role": "user", "content": line}]
            try:
                messages = [*asked, _reply(client, fields, asked)]
            except SetupError as refusal:
                if not interactive:
                    raise
                typer.secho(str(refusal), fg="red", err=True)


def _reply(client: RouterClient, fields: dict[str, Any], messages: list[Any]) -> dict[str, str]:
    """Reasoning goes to standard error, so that a pipe gets only the answer."""
    content = reasoning = ""
    body = fields | {"messages": messages, "stream": True}
    with (
        contextlib.suppress(KeyboardInterrupt),
        client.stream("/v1/chat/completions", body) as response,
    ):
        for line in _lines(response):
            event = json.loads(line.removeprefix(b"data: "))
            if "error" in event:
                raise SetupError(event["error"]["message"])
            for delta in (choice["delta"] for choice in event["choices"]):
                if thought := delta.get("reasoning"):
                    reasoning += thought
                    typer.secho(thought, dim=True, err=True, nl=False)
                if text := delta.get("content"):
                    if reasoning and not content:
                        typer.echo("\n", err=True)
                    content += text
                    typer.echo(text, nl=False)
    typer.echo()
    return {"role": "assistant", "content": content, "reasoning": reasoning}


def _lines(response: httpx.Response) -> Iterator[bytes]:
    """The events. `iter_lines` would also cut at the Unicode line separators inside their text."""
    rest = b""
    for data in response.iter_bytes():
        *lines, rest = (rest + data).split(b"\n")
        yield from (line for line in lines if line.startswith(b"data: {"))

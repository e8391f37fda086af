"""POST /tokenize and /detokenize, as vLLM has them."""

# msgspec copies an empty default for each instance.
# ruff: noqa: RUF012

from typing import Annotated, Any, ClassVar

from msgspec import Meta

from baton_router.api.body import Body, Token
from baton_router.api.chat_messages import ChatMessage, Tool, to_chat, to_toolbox
from baton_router.api.errors import ApiError
from baton_router.api.exchange import Exchange, encode
from baton_router.api.images import Downloads, prepare_with_images
from baton_router.api.rendering import render
from baton_router.api.sampling import TEMPLATE_OPTIONS, check_tokens
from baton_router.api.served import Served
from baton_router.api.truncation import MOST_TOKENS
from baton_router.text.tokenizer import TooManyTokens


class TokenizeRequest(Body, kw_only=True):
    NEUTRAL: ClassVar[dict[str, list[Any]]] = TEMPLATE_OPTIONS

    prompt: str | None = None
    messages: list[ChatMessage] | None = None
    tools: list[Tool] = []
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeRequest(Body, kw_only=True):
    tokens: Annotated[list[Token], Meta(max_length=MOST_TOKENS)]


async def tokenize(served: Served, exchange: Exchange) -> None:
    def work(downloads: Downloads) -> bytes:
        return encode(_tokenize(served.read(exchange, TokenizeRequest), served, downloads))

    await _reply(await prepare_with_images(work, served, exchange), exchange)


def _tokenize(body: TokenizeRequest, served: Served, downloads: Downloads) -> dict[str, Any]:
    tokenizer = served.tokenizer
    if body.prompt is not None and body.messages is None:
        try:
            tokens = tokenizer.encode(
                body.prompt, body.add_special_tokens is not False, MOST_TOKENS
            )
        except TooManyTokens:
            raise served.too_long("prompt") from None
    elif body.messages is not None and body.prompt is None:
        if body.add_special_tokens:
            raise ApiError("add_special_tokens", "in a chat, the template adds them.")
        chat = to_chat(
            body.messages,
            to_toolbox(body.tools, served.options),
            body.chat_template_kwargs,
            body.add_generation_prompt,
            body.continue_final_message,
            served.options,
        )
        prompt = render(chat, served, downloads, "messages", MOST_TOKENS, with_hints=False)
        tokens = served.shown_ids(prompt.tokens)
    else:
        raise ApiError("prompt", "give either `prompt` or `messages`.")
    return {
        "count": len(tokens),
        "max_model_len": served.max_model_len,
        "tokens": tokens,
        "token_strs": list(map(tokenizer.piece, tokens)) if body.return_token_strs else None,
    }


async def detokenize(served: Served, exchange: Exchange) -> None:
    def work() -> bytes:
        tokens = served.read(exchange, DetokenizeRequest).tokens
        check_tokens("tokens", max(tokens, default=0), served.source)
        return encode({"prompt": served.tokenizer.decode(tokens)})

    await _reply(await served.prepare(exchange, work), exchange)


async def _reply(encoded: bytes, exchange: Exchange) -> None:
    exchange.hold(len(encoded))
    await exchange.reply_encoded([memoryview(encoded)])

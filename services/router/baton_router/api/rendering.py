"""Checks a chat against the limits, and makes its prompt."""

import dataclasses

from baton_router.api.arguments import check_depth
from baton_router.api.body import check_limit
from baton_router.api.errors import ApiError
from baton_router.api.images import Downloads, load_images, place_images
from baton_router.api.served import Served
from baton_router.api.truncation import latest_turns
from baton_router.text.chat import Chat, ImagePart, Turn
from baton_router.text.injected import cacheable
from baton_router.text.prompt import Prompt
from baton_router.text.template import TemplateRefusal
from baton_router.text.tokenizer import TooManyTokens


def render(
    chat: Chat, served: Served, downloads: Downloads, param: str, limit: int, with_hints: bool
) -> Prompt:
    options, prompter = served.options, served.prompter
    if prompter is None:
        problem = "the model has no chat template. Use /v1/completions, or set --chat-template."
        raise ApiError(param, problem)
    if not chat.turns:
        raise ApiError(param, "there must be at least one message.")
    check_limit(param, len(chat.turns), "messages", options.max_messages, "--max-messages")
    check_depth("chat_template_kwargs", chat.variables)
    if taken := sorted(prompter.template.reserved & chat.variables.keys()):
        raise ApiError(f"chat_template_kwargs.{taken[0]}", "this name is reserved.")
    if chat.variables.get("documents") and not prompter.template.takes_documents:
        problem = "the model's chat template shows none. Put their text in a message."
        raise ApiError("documents", problem, code="unsupported_parameter")
    chat.variables = options.default_chat_template_kwargs | chat.variables
    for turn in chat.turns:
        shown = [part for part in turn.parts if isinstance(part, ImagePart)]
        if shown and turn.role not in ("user", "tool"):
            raise ApiError(shown[0].param, "only a user or a tool can show an image.")
    images = load_images(chat.images, served, downloads)
    chat = dataclasses.replace(chat, turns=cacheable(chat.turns, prompter.template))
    try:
        prompt = prompter.prompt(
            chat, limit - sum(image.length - 1 for image in images), with_hints
        )
    except TemplateRefusal as refusal:
        raise ApiError(param, f"the model's chat template refuses this chat: {refusal}") from None
    except TooManyTokens:
        raise served.too_long(param) from None
    if images and served.source.images:
        return place_images(prompt, images, served.source.images.token, param)
    return prompt


def without_oldest(chat: Chat, served: Served, downloads: Downloads, param: str, room: int) -> Chat:
    """The chat, less as many of its oldest messages as keep its prompt from fitting the room."""
    limit = served.max_model_len

    def fits(turns: list[Turn]) -> bool:
        shorter = dataclasses.replace(chat, turns=turns)
        try:
            return len(render(shorter, served, downloads, param, limit, False).tokens) <= room
        except ApiError as error:
            if error.code != "context_length_exceeded":
                raise
            return False

    # As many characters as the context has tokens are about a quarter of it.
    return dataclasses.replace(chat, turns=latest_turns(chat.turns, limit, fits))

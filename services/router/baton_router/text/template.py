"""A model's chat template, and what it can and cannot render.

Templates do not declare what they support, so it is found out by rendering small chats.
"""

import inspect
import json
import logging
import re
from pathlib import Path
from typing import Any, Literal, get_args

import jinja2

from baton.errors import SetupError
from baton_router.text.calls import (
    DEEPSEEK_V4,
    DEEPSEEK_V32,
    FORMATS,
    GLM,
    HERMES,
    KIMI,
    LLAMA,
    XML,
)
from baton_router.text.parser import END_THINK, THINK, Reasoning
from baton_router.text.tokenizer import Disguise, Tokenizer

log = logging.getLogger(__name__)

Message = dict[str, Any]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

# For the models whose chat is published as a script, by their `model_type`.
_BUILT_IN = {path.stem: path for path in Path(__file__).with_name("templates").glob("*.jinja")}

_SYSTEM = {"role": "system", "content": "Sx"}
_USER = {"role": "user", "content": "Ux"}
_ASSISTANT = {"role": "assistant", "content": "Ax"}
_CALL = {"id": "call0000x", "type": "function", "function": {"name": "Fx", "arguments": {}}}
_DOCUMENT = {"title": "Dx", "text": "Dx", "doc_id": 1}
_TOOL = {"type": "function", "function": {"name": "Tx", "description": "", "parameters": {}}}


class TemplateRefusal(Exception):
    """The template does not take this chat."""


class ChatTemplate:
    def __init__(
        self,
        tokenizer: Tokenizer,
        jinja: str,
        call_format: str = "auto",
        reasoning_format: str = "auto",
    ) -> None:
        self._apply = tokenizer.pretrained.apply_chat_template
        self._jinja = jinja
        self._sorts_tools = tokenizer.sorts_tools
        # As variables, these would change how `transformers` renders, or which template it runs.
        self.reserved = {*inspect.signature(self._apply).parameters, "messages", "conversations"}
        self.reserved |= {"self", "sanitize_control_tokens", "return_assistant_tokens_mask"}
        self.reserved -= {"documents"}
        self._nearest_effort: dict[str, str] = {}

        try:
            shown = "Ux" in self.render([_USER])
        except TemplateRefusal as error:
            raise SetupError(f"The chat template fails ({error}): mend it.") from None
        if not shown:
            raise SetupError("The chat template leaves out the user's message: mend it.")
        self.takes_system = "Sx" in self._try([_SYSTEM, _USER])
        self.takes_late_system = "Sx" in self._try([_USER, _ASSISTANT, _SYSTEM, _USER])
        self.needs_user = not self._try([_SYSTEM])
        self.takes_tools = "Tx" in self._try([_USER], [_TOOL])
        calls = {"role": "assistant", "content": "", "tool_calls": [_CALL, _CALL]}
        called = self._try([_USER, calls], [_TOOL])
        self.takes_parallel_calls = max(map(called.count, ["Fx", "call0000x"])) > 1
        parts = [{"type": "text", "text": "Px"}] * 2
        joined = "PxPx" in self._try([{"role": "user", "content": parts}])
        self.part_separator = "" if joined else "\n"
        around = self._try([{"role": "user", "content": [parts[0], {"type": "image"}, parts[1]]}])
        marker = re.search(r"Px(<[^\s'\"]+>)Px", around)
        self.image_marker = marker[1] if marker else ""
        self.takes_documents = "Dx" in self._try([_USER], documents=[_DOCUMENT])
        self.takes_verbosity = self._try([_USER], verbosity="low") != self._try(
            [_USER], verbosity="high"
        )
        self._nearest_effort = self._find_nearest_efforts()
        self.shows_reasoning = END_THINK in jinja or "reasoning_content" in jinja

        if call_format != "auto":
            self.calls = FORMATS[call_format]
        elif shown_in := [f for f in (KIMI, DEEPSEEK_V4, DEEPSEEK_V32) if f.opener in called]:
            self.calls = shown_in[0]
        elif "<arg_key>" in jinja:
            self.calls = GLM
        elif "<function=" in jinja and "<parameter=" in jinja:
            self.calls = XML
        elif self.takes_tools and "<tool_call>" not in jinja and '"parameters"' in jinja:
            self.calls = LLAMA
        else:
            self.calls = HERMES
        self._marked = THINK in jinja or END_THINK in jinja
        self._thinks = self._marked if reasoning_format == "auto" else reasoning_format != "none"

        markup = {text for text in tokenizer.added if text.strip() and text in jinja}
        # DeepSeek does not flag the tokens of its roles as special.
        turns = self._try([_USER, _ASSISTANT, _USER])
        roles = {text for text in markup - {THINK, END_THINK} if text in turns}
        self.disguise_special = Disguise(tokenizer.special | roles)
        self.disguise_markup = Disguise(tokenizer.special | markup)

    def render(
        self,
        messages: list[Message],
        tools: list[Any] | None = None,
        variables: dict[str, Any] | None = None,
        add_header: bool = True,
        continue_last: bool = False,
    ) -> str:
        variables = variables or {}
        if isinstance(effort := variables.get("reasoning_effort"), str):
            variables = variables | {"reasoning_effort": self._nearest_effort.get(effort, effort)}
        if self._sorts_tools:
            tools = json.loads(json.dumps(tools, sort_keys=True))
        try:
            return self._apply(
                messages,
                tools=tools or None,
                chat_template=self._jinja,
                tokenize=False,
                add_generation_prompt=add_header,
                continue_final_message=continue_last,
                **variables,
            )
        except jinja2.TemplateSyntaxError as error:
            raise TemplateRefusal(f"line {error.lineno}: {error.message}") from None
        except Exception as error:  # a template is a program, and may fail in any way
            raise TemplateRefusal(str(error).partition("\n")[0][:200]) from None

    def reasoning(self, prompt: str) -> Reasoning:
        """Where a reply to this rendered prompt stands."""
        end = prompt[-64:].rstrip()
        if not self._thinks or end.endswith(END_THINK):
            return "closed"
        return "open" if end.endswith(THINK) else "optional" if self._marked else "unlikely"

    def _find_nearest_efforts(self) -> dict[str, str]:
        """For each level, the nearest one that the template does not refuse: of two, the higher."""
        levels = get_args(Effort)
        known = [n for n, name in enumerate(levels) if self._try([_USER], reasoning_effort=name)]
        # `none` is no way to think a little.
        return {
            name: levels[min(known, key=lambda n: (n == 0 != at, abs(n - at), -n), default=at)]
            for at, name in enumerate(levels)
        }

    def _try(self, messages: list[Any], tools: list[Any] | None = None, **variables: Any) -> str:
        try:
            return self.render(messages, tools, variables)
        except TemplateRefusal:
            return ""


def find_source(tokenizer: Tokenizer, option: str | None, model_type: str = "") -> str | None:
    """The template that --chat-template gives, or else the model's own, or else Baton's for it."""
    if option is None and (own := tokenizer.pretrained.chat_template):
        return own.get("tool_use", own.get("default")) if isinstance(own, dict) else own
    if built_in := _BUILT_IN.get(model_type if option is None else option):
        return built_in.read_text(encoding="utf-8")
    if option is None:
        return None
    if "{{" in option or "{%" in option:
        return option
    try:
        jinja = Path(option).expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SetupError(f"Cannot read --chat-template {option}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise SetupError(f"--chat-template {option} is not UTF-8: save it as that.") from None
    # Jinja drops the first newline after a tag, and the last one of a file.
    if re.search(r"[^-]%}(?!\n{1,2}\Z)\s+\Z", jinja):
        log.warning("%s ends in white space after its last tag, which ends every prompt", option)
    return jinja

"""The request of Anthropic's /v1/messages."""

# msgspec copies an empty default for each instance.
# ruff: noqa: RUF012

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from baton_router.api.body import Count, Fields, Loader, Name, Positive
from baton_router.api.errors import ApiError
from baton_router.api.messages_content import (
    CustomTool,
    InputMessage,
    Text,
    declare,
    to_parts,
    to_turns,
)
from baton_router.api.options import ApiOptions
from baton_router.api.prepare import ChatSpec, Params, ToolChoice
from baton_router.api.sampling import SamplingBody, stop_strings
from baton_router.api.toolbox import Toolbox
from baton_router.text.chat import Chat, Turn
from baton_router.text.grammar import ContentFormat


class ToolUseChoice(Struct, kw_only=True):
    type: Literal["auto", "any", "tool", "none"]
    name: Name | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingOptions(Struct, kw_only=True):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Count | None = None


class OutputFormat(Struct, kw_only=True):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(Fields, kw_only=True):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: OutputFormat | None = None


class CountTokensRequest(SamplingBody, kw_only=True):
    HARMLESS: ClassVar[frozenset[str]] = SamplingBody.HARMLESS | {
        "cache_control",
        "context_management",
        "inference_geo",
        "speed",
        "user_profile_id",
        "workspace_id",
    }
    NEUTRAL: ClassVar[dict[str, list[Any]]] = SamplingBody.NEUTRAL | {
        "container": [],
        "mcp_servers": [[]],
        "compaction": [],
        "resumption": [],
        "thread": [],
    }

    messages: Annotated[list[InputMessage], Meta(min_length=1)]
    system: str | list[Text] = ""
    max_tokens: Positive | None = None
    tools: list[CustomTool] = []
    tool_choice: ToolUseChoice | None = None
    thinking: ThinkingOptions | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # the earlier name of `output_config.format`
    chat_template_kwargs: dict[str, Any] = {}

    def chat(self, toolbox: Toolbox, options: ApiOptions) -> Chat:
        declare(self.tools, toolbox)
        turns = [Turn("system", to_parts(self.system, "system", toolbox))] if self.system else []
        loader = Loader(options)
        for index, message in enumerate(self.messages):
            turns += to_turns(message, f"messages[{index}]", toolbox, loader)
        # Unless they ask for thinking, clients take the first block of a reply for its text.
        variables: dict[str, Any] = {
            "enable_thinking": bool(self.thinking and self.thinking.type != "disabled")
        }
        if self.output_config and self.output_config.effort:
            variables["reasoning_effort"] = self.output_config.effort
        last = turns[-1] if turns else Turn("system")
        if last.role == "assistant" and not any(last.parts) and not last.calls:
            turns.pop()
        prefilled = last.role == "assistant" and any(last.parts) and not last.calls
        variables |= self.chat_template_kwargs
        return Chat(turns, toolbox.listed, variables, not prefilled, prefilled)


class MessagesRequest(CountTokensRequest, kw_only=True):
    max_tokens: Positive
    stop_sequences: list[str] = []

    def to_spec(self, options: ApiOptions) -> ChatSpec:
        config = self.output_config or OutputConfig()
        format = config.format or self.output_format
        toolbox = Toolbox(options)
        return ChatSpec(
            chat=self.chat(toolbox, options),
            tools=toolbox,
            body=self,
            stops=stop_strings(self.stop_sequences or self.stop, options, "stop_sequences"),
            max_tokens=self.max_tokens,
            tool_choice=self._tool_choice(toolbox),
            content_format=ContentFormat("json", format.schema) if format else None,
            params=Params(
                content_format="output_config.format" if config.format else "output_format"
            ),
            budget_tokens=self.thinking.budget_tokens if self.thinking else None,
            fit_reply=True,
        )

    def _tool_choice(self, toolbox: Toolbox) -> ToolChoice:
        choice = self.tool_choice or ToolUseChoice(type="auto")
        if choice.type != "tool":
            parallel = not choice.disable_parallel_tool_use
            return ToolChoice("required" if choice.type == "any" else choice.type, None, parallel)
        if choice.name is None:
            raise ApiError("tool_choice.name", "this field is required.")
        return ToolChoice("required", [toolbox.chosen(choice.name)], parallel=False)

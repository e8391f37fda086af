"""The request of /v1/chat/completions."""

# msgspec copies an empty default for each instance.
# ruff: noqa: RUF012

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from baton_router.api import prompt_logprobs
from baton_router.api.body import Count, Name, Positive
from baton_router.api.chat_messages import ChatMessage, Tool, to_chat, to_toolbox
from baton_router.api.choices import ChoicesBody
from baton_router.api.errors import ApiError
from baton_router.api.options import ApiOptions
from baton_router.api.prepare import ChatSpec, Params, ToolChoice, ToolMode, Verbosity
from baton_router.api.sampling import stop_strings
from baton_router.api.thinking import thinking_variables
from baton_router.api.toolbox import Toolbox
from baton_router.text.template import Effort


class FunctionName(Struct):
    name: Name


class NamedTool(Struct, tag="function"):
    function: FunctionName

    @property
    def name(self) -> str:
        return self.function.name


class NamedCustomTool(Struct, tag="custom"):
    custom: FunctionName

    @property
    def name(self) -> str:
        return self.custom.name


class AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: Annotated[list[NamedTool | NamedCustomTool], Meta(min_length=1)]


class SomeTools(Struct, tag="allowed_tools"):
    allowed_tools: AllowedTools


class ChatRequest(ChoicesBody, kw_only=True):
    HARMLESS: ClassVar[frozenset[str]] = ChoicesBody.HARMLESS | {"prediction"}
    NEUTRAL: ClassVar[dict[str, list[Any]]] = ChoicesBody.NEUTRAL | {
        "modalities": [["text"]],
        "audio": [],
        "functions": [[]],
        "function_call": ["none"],
        "echo": [False],
        "add_special_tokens": [False],
        "return_prompt_text": [False],
    }

    messages: Annotated[list[ChatMessage], Meta(min_length=1)]
    max_completion_tokens: Positive | None = None
    max_tokens: Positive | None = None
    logprobs: bool = False
    top_logprobs: Count = 0
    tools: list[Tool] = []
    tool_choice: ToolMode | NamedTool | NamedCustomTool | SomeTools = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    verbosity: Verbosity | None = None
    documents: list[dict[str, Any]] = []
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    def to_spec(self, options: ApiOptions) -> ChatSpec:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs", "it needs `logprobs` to be true.")
        variables = thinking_variables(self.reasoning_effort, self.chat_template_kwargs)
        if self.documents:
            variables = variables | {"documents": self.documents}
        prompt_logprobs.check_request(self, options)
        toolbox = to_toolbox(self.tools, options)
        chat = to_chat(
            self.messages,
            toolbox,
            variables,
            self.add_generation_prompt,
            self.continue_final_message,
            options,
        )
        content_format, format_param = self.content_format(options)
        length_param = "max_completion_tokens" if self.max_completion_tokens else "max_tokens"
        return ChatSpec(
            chat=chat,
            tools=toolbox,
            body=self,
            stops=stop_strings(self.stop, options),
            max_tokens=self.max_completion_tokens or self.max_tokens,
            tool_choice=self._tool_choice(toolbox),
            content_format=content_format,
            params=Params(max_tokens=length_param, content_format=format_param),
            n=self.n,
            verbosity=self.verbosity,
            prompt_logprobs=self.prompt_logprobs,
            logprobs=self.top_logprobs if self.logprobs else None,
        )

    def _tool_choice(self, toolbox: Toolbox) -> ToolChoice:
        choice = self.tool_choice
        if isinstance(choice, NamedTool | NamedCustomTool):
            return ToolChoice("required", [toolbox.chosen(choice.name)], parallel=False)
        if isinstance(choice, SomeTools):
            names = [toolbox.chosen(tool.name) for tool in choice.allowed_tools.tools]
            return ToolChoice(choice.allowed_tools.mode, names, self.parallel_tool_calls)
        return ToolChoice(choice, None, self.parallel_tool_calls)

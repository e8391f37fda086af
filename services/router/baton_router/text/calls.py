"""The ways that models write tool calls."""

from dataclasses import dataclass
from typing import Literal

from baton_router.text.schema import Schema

Functions = dict[str, Schema]  # each function's name, and the schema of its arguments

BAR = "\N{FULLWIDTH VERTICAL LINE}"
DSML = f"{BAR}DSML{BAR}"  # one token, which stands inside each of DeepSeek's tags
KIMI_CALL, KIMI_ARGUMENTS = "<|tool_call_begin|>", "<|tool_call_argument_begin|>"
KIMI_CALL_END = "<|tool_call_end|>"


@dataclass(frozen=True)
class Parameters:
    """How a format writes each argument in tags of its own."""

    key: tuple[str, str]  # around its name
    value_end: str
    ends: tuple[str, ...]  # any of them ends the list
    reserved: tuple[str, ...] = ()  # which no value holds under a grammar
    before_text: str = ""
    before_json: str = ""


@dataclass(frozen=True)
class CallFormat:
    style: Literal["xml", "json", "bare", "kimi", "dsml", "glm"]
    opener: str  # of each call, or in `kimi` and `dsml` of them all
    closer: str
    tokens: tuple[str, ...]  # the markup that may be added tokens. Calls begin with the first.
    reserved: tuple[str, ...]  # which is only in calls under a grammar
    parameters: Parameters | None = None  # None where the arguments are JSON

    @property
    def bare(self) -> bool:
        """The opener is optional, and calls come only at the start of a reply."""
        return self.style == "bare"


_TAGS = "<tool_call>", "</tool_call>"
_SECTION = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
_KIMI_TOKENS = *_SECTION, KIMI_CALL, KIMI_ARGUMENTS, KIMI_CALL_END
_GLM_TOKENS = *_TAGS, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"
_ANY_DSML = f"{BAR}DSML", "|DSML"  # models also write it with plain bars

XML_PARAMETERS = Parameters(("<parameter=", ">\n"), "\n</parameter>\n", ("</function>",))
_GLM_PARAMETERS = Parameters(
    ("<arg_key>", "</arg_key><arg_value>"), "</arg_value>", _TAGS[1:], ("</arg_value>",)
)
_DSML_PARAMETERS = Parameters(
    (f'\n<{DSML}parameter name="', '" string="'),
    f"</{DSML}parameter>",
    (f"\n</{DSML}invoke>", f"\n\n</{DSML}invoke>"),  # an empty list is an empty line
    _ANY_DSML,
    before_text='true">',
    before_json='false">',
)


def _dsml(section: str) -> CallFormat:
    tags = f"<{DSML}{section}>", f"</{DSML}{section}>"
    return CallFormat("dsml", *tags, (DSML,), _ANY_DSML, _DSML_PARAMETERS)


XML = CallFormat("xml", *_TAGS, _TAGS, _TAGS[:1], XML_PARAMETERS)
HERMES = CallFormat("json", *_TAGS, _TAGS, _TAGS[:1])
LLAMA = CallFormat("bare", "<|python_tag|>", "", ("<|python_tag|>",), ())
KIMI = CallFormat("kimi", *_SECTION, _KIMI_TOKENS, _KIMI_TOKENS)
GLM = CallFormat("glm", *_TAGS, _GLM_TOKENS, _TAGS[:1], _GLM_PARAMETERS)
DEEPSEEK_V32, DEEPSEEK_V4 = _dsml("function_calls"), _dsml("tool_calls")

# By vLLM's names for them.
FORMATS = {"qwen3_xml": XML, "qwen3_coder": XML, "hermes": HERMES, "llama3_json": LLAMA}
FORMATS |= {"kimi_k2": KIMI, "deepseek_v32": DEEPSEEK_V32, "deepseek_v4": DEEPSEEK_V4, "glm47": GLM}


def declared_name(written: str, functions: Functions) -> str | None:
    """The one function that the model can mean, despite a wrong case or OpenAI's prefix."""
    if written in functions:
        return written
    meant = written.removeprefix("functions.")
    if meant in functions:
        return meant
    alike = [name for name in functions if name.lower() == meant.lower()]
    return alike[0] if len(alike) == 1 else None

"""Chat templates with the habits of the published ones, and Qwen3.5's own where it is at hand."""

from pathlib import Path

import pytest

QWEN = Path(__file__).parents[4] / "shared/models/qwen3.5-4b/chat_template.jinja"

# Thinks by default, drops the reasoning of earlier turns, and is strict about the order of roles.
XML = """\
{%- set state = namespace(query=-1) %}
{%- for m in messages %}
  {%- if m.role == 'user' %}{% set state.query = loop.index0 %}{% endif %}
  {%- if m.role == 'system' and not loop.first %}{{ raise_exception('Late system.') }}{% endif %}
{%- endfor %}
{%- if state.query < 0 %}{{ raise_exception('No user.') }}{% endif %}
{%- if tools %}{{ '<|im_start|>tools\\n' ~ tools | tojson ~ '<|im_end|>\\n' }}{% endif %}
{%- for m in messages %}
  {{- '<|im_start|>' ~ m.role ~ '\\n' }}
  {%- if m.role == 'assistant' and loop.index0 > state.query %}
    {{- '<think>\\n' ~ m.reasoning_content | default('') ~ '\\n</think>\\n\\n' }}
  {%- endif %}
  {{- '<tool_response>' ~ m.content ~ '</tool_response>' if m.role == 'tool' else m.content }}
  {%- for call in m.tool_calls | default([]) %}
    {{- '<tool_call>\\n<function=' ~ call.function.name ~ '>\\n' }}
    {%- for key, value in call.function.arguments | items %}
      {{- '<parameter=' ~ key ~ '>\\n' ~ value ~ '\\n</parameter>\\n' }}
    {%- endfor %}
    {{- '</function>\\n</tool_call>' }}
  {%- endfor %}
  {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- '<|im_start|>assistant\\n<think>\\n' }}
  {%- if enable_thinking is false %}{{ '\\n</think>\\n\\n' }}{% endif %}
{%- endif %}"""

# All of Qwen3.5's habits with text, which XML has only some of:
# - the tools and the system prompt share one turn, in which the tools come first;
# - the instructions for tools contain markup tokens;
# - content may be a list of parts or missing, and is trimmed, as reasoning is;
# - reasoning may also be inside the content, and stays only after the last question;
# - results go in a user's turn, those in a row in the same one, and such a turn is no question;
# - arguments that are lists or objects are JSON, and the others are as Python prints them.
LIKE_QWEN = """\
{%- macro text(m) %}
  {%- set parts = [{'text': m.content}] if m.content is string else m.content or [] %}
  {{- parts | map(attribute='text') | join | trim }}
{%- endmacro %}
{%- set chat = namespace(question=none) %}
{%- for m in messages %}
  {%- if m.role not in ('system', 'user', 'assistant', 'tool') %}
    {{- raise_exception('Unknown role.') }}
  {%- elif m.role == 'system' and not loop.first %}
    {{- raise_exception('Late system.') }}
  {%- elif m.role == 'user' and not text(m).startswith('<tool_response>') %}
    {%- set chat.question = loop.index %}
  {%- endif %}
{%- endfor %}
{%- if chat.question is none %}{{ raise_exception('No question.') }}{% endif %}
{%- set offer %}
  {%- for tool in tools or [] %}{{ tool | tojson ~ '\\n' }}{% endfor %}
  {%- if tools %}Call one as <tool_call><function=NAME>...</function></tool_call>{% endif %}
{%- endset %}
{%- set system = text(messages[0]) if messages[0].role == 'system' else '' %}
{%- if tools or messages[0].role == 'system' %}
  {{- '<|im_start|>system\\n' ~ [offer, system] | select | join('\\n\\n') ~ '<|im_end|>\\n' }}
{%- endif %}
{%- for m in messages %}
  {%- if m.role == 'user' %}
    {{- '<|im_start|>user\\n' ~ text(m) ~ '<|im_end|>\\n' }}
  {%- elif m.role == 'tool' %}
    {%- if loop.first or loop.previtem.role != 'tool' %}<|im_start|>user{% endif %}
    {{- '\\n<tool_response>\\n' ~ text(m) ~ '\\n</tool_response>' }}
    {%- if loop.last or loop.nextitem.role != 'tool' %}{{ '<|im_end|>\\n' }}{% endif %}
  {%- elif m.role == 'assistant' %}
    {%- set apart = m.reasoning_content is string %}
    {%- set inline, _, answer = ('', '', text(m)) if apart else text(m).rpartition('</think>') %}
    {%- set thought = m.reasoning_content if apart else inline.rpartition('<think>')[2] %}
    {{- '<|im_start|>assistant\\n' }}
    {%- if loop.index > chat.question %}
      {{- '<think>\\n' ~ thought | trim ~ '\\n</think>\\n\\n' }}
    {%- endif %}
    {{- answer | trim }}
    {%- for call in m.tool_calls or [] %}
      {{- '\\n' if not loop.first else '\\n\\n' if answer else '' }}
      {{- '<tool_call>\\n<function=' ~ call.function.name ~ '>\\n' }}
      {%- for key, value in call.function.arguments | items %}
        {%- set shown = value | tojson if value is iterable and value is not string else value %}
        {{- '<parameter=' ~ key ~ '>\\n' ~ shown ~ '\\n</parameter>\\n' }}
      {%- endfor %}
      {{- '</function>\\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\\n' }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- '<|im_start|>assistant\\n<think>\\n' }}
  {%- if enable_thinking is false %}{{ '\\n</think>\\n\\n' }}{% endif %}
{%- endif %}"""

needs_qwen_template = pytest.mark.skipif(not QWEN.is_file(), reason="needs Qwen3.5's template")
# Tests of these habits always run on the first, and on the real one too where it is at hand.
QWEN_SOURCES = [
    pytest.param(LIKE_QWEN, id="like qwen"),
    pytest.param(QWEN.is_file() and QWEN.read_text(), id="qwen", marks=needs_qwen_template),
]

JSON_IN_TAGS = """\
{%- if tools %}{{ '<|im_start|>tools\\n' ~ tools | tojson ~ '<|im_end|>\\n' }}{% endif %}
{%- for m in messages %}
  {{- '<|im_start|>' ~ m.role ~ '\\n' ~ m.content }}
  {%- for call in m.tool_calls | default([]) %}
    {{- '<tool_call>\\n' ~ call.function | tojson ~ '\\n</tool_call>' }}
  {%- endfor %}
  {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""

# Like Llama 3.1's, it takes one call in a message.
BARE_JSON = """\
{%- if tools %}{{ '<|im_start|>tools\\n' ~ tools | tojson ~ '<|im_end|>\\n' }}{% endif %}
{%- for m in messages %}
  {{- '<|im_start|>' ~ m.role ~ '\\n' ~ m.content }}
  {%- if 'tool_calls' in m %}
    {%- if m.tool_calls | length != 1 %}{{ raise_exception('One call at a time.') }}{% endif %}
    {%- set f = m.tool_calls[0].function %}
    {{- '{"name": "' ~ f.name ~ '", "parameters": ' ~ f.arguments | tojson ~ '}' }}
  {%- endif %}
  {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""

PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 12},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "metric": {"type": "boolean"},
    },
    "required": ["city", "days"],
}
WEATHER = {
    "type": "function",
    "function": {"name": "weather", "description": "The forecast.", "parameters": PARAMETERS},
}


def xml_call(name, **arguments):
    lines = "".join(f"<parameter={key}>\n{v}\n</parameter>\n" for key, v in arguments.items())
    return f"<tool_call>\n<function={name}>\n{lines}</function>\n</tool_call>"

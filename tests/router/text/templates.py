"""Chat templates with the habits of the published ones, and Qwen3.5's own where it is at hand."""

from pathlib import Path

import pytest

QWEN = Path(__file__).parents[4] / "shared/models/qwen3.5-4b/chat_template.jinja"
needs_qwen_template = pytest.mark.skipif(not QWEN.is_file(), reason="needs Qwen3.5's template")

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

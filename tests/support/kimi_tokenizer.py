"""A small tokenizer in the files that Kimi Linear is published with."""

import base64
import json
import random

from tests.support.checkpoints import VOCAB_SIZE

TEXTS = [
    "汉字and漢字Mixed中文，。かなカナ한글 々〇〆𠀀 中 文x",  # noqa: RUF001
    "I'm sure they'RE HTTPServer's camelCase DON'T we'Ll o'd ǅungla e\u0301É",
    "1234567 3.14159 ٣٤٥٦ x2½Ⅷ",
    "a  b   \n\n  c\t\r\n \u00a0\u3000d\x85\x1c\u2028  ",
    "👩‍👩‍👧 🙂!!\n/usr/*\n//x ?>\n\n\x00",
]
UNMERGED = " zyxw"  # a token that no merge leads to
FIRST_CONTROL = VOCAB_SIZE - 256
_SPECIAL = {0: "[BOS]", 1: "[EOS]", 2: "<|im_end|>", 3: "<|im_user|>", 4: "<|im_assistant|>"}
_SPECIAL |= {10: "<|im_system|>", 17: "<|im_middle|>", 254: "[UNK]", 255: "[PAD]"}
_CALLS = ["s_section_begin", "s_section_end", "_begin", "_argument_begin", "_end"]
_MARKUP = {11 + n: f"<|tool_call{name}|>" for n, name in enumerate(_CALLS)}
CONTROLS = {text: FIRST_CONTROL + n for n, text in (_SPECIAL | _MARKUP).items()}

# As in the published ones, a call shows only its id, and a result repeats that.
TEMPLATE = """\
{%- if tools %}
  {{- '<|im_system|>tool_declare<|im_middle|>' ~ tools | tojson ~ '<|im_end|>' }}
{%- endif %}
{%- for m in messages %}
  {{- '<|im_' ~ ('system' if m.role == 'tool' else m.role) ~ '|>' ~ m.role ~ '<|im_middle|>' }}
  {%- if m.role == 'tool' %}{{ '## Return of ' ~ m.tool_call_id ~ '\\n' }}{% endif %}
  {{- m.content }}
  {%- for call in m.tool_calls or [] %}
    {%- if loop.first %}<|tool_calls_section_begin|>{% endif %}
    {{- '<|tool_call_begin|>' ~ call.id ~ '<|tool_call_argument_begin|>' }}
    {{- call.function.arguments | tojson ~ '<|tool_call_end|>' }}
    {%- if loop.last %}<|tool_calls_section_end|>{% endif %}
  {%- endfor %}
  {{- '<|im_end|>' }}
{%- endfor %}
{%- if add_generation_prompt %}<|im_assistant|>assistant<|im_middle|>{% endif %}"""


def ranks():
    """Runs of the texts' bytes in a random order. They cross the places where a text is split, so
    a wrong split gives other ids.
    """
    data = "".join(TEXTS).encode()
    runs = {data[at : at + size] for size in range(2, 12) for at in range(len(data) - size + 1)}
    chosen = sorted(runs, key=lambda run: (len(run), run))[: FIRST_CONTROL - 257]
    chosen.append(UNMERGED.encode())
    random.Random(0).shuffle(chosen)
    return {token: id for id, token in enumerate([bytes([n]) for n in range(256)] + chosen)}


def write_kimi_tokenizer(folder):
    lines = [f"{base64.b64encode(token).decode()} {id}\n" for token, id in ranks().items()]
    (folder / "tiktoken.model").write_text("".join(lines))
    config = {
        "added_tokens_decoder": {
            id: {"content": text, "normalized": False, "special": text in _SPECIAL.values()}
            for text, id in CONTROLS.items()
        },
        "additional_special_tokens": ["<|im_end|>", "<|im_user|>"],
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "tokenizer_class": "TikTokenTokenizer",
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
        "pad_token": "[PAD]",
        "unk_token": "[UNK]",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "tokenization_kimi.py").write_text("raise SystemExit('remote code ran')\n")

"""The tokenizers of Kimi, DeepSeek and GLM in small, and calls as those models write them."""

import json

from baton_router.text.calls import BAR, DEEPSEEK_V4, DEEPSEEK_V32, DSML, GLM, KIMI
from tests.support.checkpoints import VOCAB_SIZE, write_tokenizer

USER, ASSISTANT = f"<{BAR}User{BAR}>", f"<{BAR}Assistant{BAR}>"
BEGIN, END = f"<{BAR}begin▁of▁sentence{BAR}>", f"<{BAR}end▁of▁sentence{BAR}>"
FORMATS = {"kimi": KIMI, "v4": DEEPSEEK_V4, "v32": DEEPSEEK_V32, "glm": GLM}

GLM_TEMPLATE = """\
{%- if tools %}{{ '<|im_start|>tools\\n' ~ tools | tojson }}{% endif %}
{%- for m in messages %}
  {{- '<|im_start|>' ~ m.role ~ '\\n' ~ ('</think>' if m.role == 'assistant' else '') ~ m.content }}
  {%- for call in m.tool_calls or [] %}
    {{- '<tool_call>' ~ call.function.name }}
    {%- for key, value in call.function.arguments | items %}
      {{- '<arg_key>' ~ key ~ '</arg_key><arg_value>' }}
      {{- (value if value is string else value | tojson) ~ '</arg_value>' }}
    {%- endfor %}
    {{- '</tool_call>' }}
  {%- endfor %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n<think>' }}{% endif %}"""


def write_markup_tokenizer(folder, special=False):
    """With all three's markup. Like DeepSeek's, it is searched for after normalization."""
    from tokenizers import AddedToken, Tokenizer

    markup = [USER, ASSISTANT, DSML, *KIMI.tokens, *GLM.tokens[2:]]
    write_tokenizer(folder, VOCAB_SIZE - len(markup) - 2)
    (folder / "chat_template.jinja").unlink()
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens([BEGIN, END])
    tokenizer.add_tokens([AddedToken(text, special=special, normalized=True) for text in markup])
    tokenizer.save(str(folder / "tokenizer.json"))


def dsml(text):
    """Of a text in which `@` stands for the token."""
    return text.replace("@", DSML)


def written(calls, *made):
    """Each call is a name and its arguments."""

    def shown(value):
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    texts = []
    for number, (name, arguments) in enumerate(made):
        if calls is KIMI:
            head = f"<|tool_call_begin|>functions.{name}:{number}<|tool_call_argument_begin|>"
            texts.append(f"{head}{shown(arguments)}<|tool_call_end|>")
        elif calls is GLM:
            pair = "<arg_key>{}</arg_key><arg_value>{}</arg_value>"
            pairs = "".join(pair.format(key, shown(value)) for key, value in arguments.items())
            texts.append(f"<tool_call>{name}{pairs}</tool_call>")
        else:
            line = dsml('<@parameter name="{}" string="{}">{}</@parameter>')
            lines = "\n".join(
                line.format(key, shown(isinstance(value, str)), shown(value))
                for key, value in arguments.items()
            )
            texts.append(dsml('<@invoke name="{}">\n{}\n</@invoke>\n').format(name, lines))
    if calls is GLM:
        return "".join(texts)
    gap = "" if calls is KIMI else "\n"
    return 2 * gap + calls.opener + gap + "".join(texts) + calls.closer

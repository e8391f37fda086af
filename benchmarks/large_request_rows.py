"""The requests of large_requests.py, sized from the API's default limits, and its tiny model."""

import base64
import io
import json
import random
import string
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice, product
from pathlib import Path
from typing import Any

from PIL import Image
from shapes import CHAT_TEMPLATE, IMAGE_MARKER, VISION_4B, qwen
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from baton_router.api.options import ApiOptions
from baton_router.api.truncation import MOST_TOKENS

CHAT, COMPLETE, RESPOND = "/v1/chat/completions", "/v1/completions", "/v1/responses"
CONTEXT = 65_536
VOCAB = 49_152
LIMITS = ApiOptions()
MANY = LIMITS.max_choices
Body = dict[str, Any]


@dataclass
class Row:
    name: str
    status: int
    path: str
    body: Callable[[], Body | list[Body]]
    count: int = 1  # of requests, sent at once
    crowds: bool = False  # they are enough to fill the queue, and only some get `status`

    def encoded(self) -> list[bytes]:
        body = self.body()
        if isinstance(body, list):
            return [json.dumps(each).encode() for each in body]
        return [json.dumps(body).encode()] * self.count


def chat(*parts: Any, **fields: Any) -> Body:
    messages = [{"role": "user", "content": [*parts, "Hi"] if parts else "Hi"}]
    return {"messages": messages, "max_tokens": 32, "ignore_eos": True, "stream": True} | fields


def completion(prompt: Any, **fields: Any) -> Body:
    return {"prompt": prompt, "max_tokens": 32, "ignore_eos": True, "stream": True} | fields


def response(padding: int, **fields: Any) -> Body:
    """Random text, so that it takes long to compress for the store."""
    noise = base64.b64encode(random.Random(0).randbytes(padding // 4 * 3)).decode()
    return {"input": "Hi", "max_output_tokens": 32, "stream": True, "user": noise} | fields


def messages(count: int) -> Body:
    return chat(messages=[{"role": "user", "content": "a"}] * count)


def arrays(more: int) -> Body:
    """Empty arrays are the values that cost the most for their bytes."""
    return chat(chat_template_kwargs={"unused": [[]] * (LIMITS.max_body_values // 9 + more)})


def image(side: int, padding: int = 0, shade: int = 0) -> Body:
    Image.new("L", (side, side), shade).save(file := io.BytesIO(), "PNG")
    data = base64.b64encode(file.getvalue() + bytes(padding)).decode()
    return {"type": "image_url", "image_url": f"data:image/png;base64,{data}"}


def schema(count: int, required: bool = True) -> Body:
    properties = {f"p{number}": {"type": "string"} for number in range(count)}
    return {"type": "object", "properties": properties, "required": [*properties] * required}


def formatted(schema: Body, **fields: Any) -> Body:
    return chat(structured_outputs={"json": schema}, **fields)


def tools(count: int) -> Body:
    listed = [{"function": {"name": f"f{number}"}} for number in range(count)]
    return chat(tools=listed, tool_choice="required")


def echo(tokens: int, n: int) -> Body:
    prompt = [1000 + number for number in range(tokens)]
    return completion(prompt, n=n, echo=True, logprobs=20, max_tokens=1, stream=False)


def stops(count: int) -> Body:
    """The reply is all `a`, so that it keeps beginning the first of them."""
    longest = LIMITS.max_stop_chars
    texts = ["a" * (longest - 1) + "!", *(f"a{n}".ljust(longest, "!") for n in range(count - 1))]
    return completion("a", stop=texts, structured_outputs={"regex": "a+"}, n=64, max_tokens=2000)


def rows() -> list[Row]:
    full, images, side = LIMITS.max_body_bytes, LIMITS.max_images, int(LIMITS.max_image_pixels**0.5)
    echoed, values = LIMITS.max_echo_tokens // 21, LIMITS.max_body_values
    bias = dict.fromkeys(range(VOCAB), 0.5)
    prompts = [[1000 + number] * 64 for number in range(MANY + 1)]
    patterns = [chat(structured_outputs={"regex": f"[a-z]{{3}}{n}"}) for n in range(100)]
    return [
        Row("body", 200, CHAT, lambda: chat(user="u" * (full - 200))),
        Row("body-past", 413, CHAT, lambda: chat(user="u" * full)),
        Row("stored", 200, RESPOND, lambda: response(full - 200)),
        Row("stored-background", 200, RESPOND, lambda: response(full - 200, background=True)),
        Row("values", 200, CHAT, lambda: arrays(-100)),
        Row("values-past", 400, CHAT, lambda: arrays(1)),
        Row("messages", 200, CHAT, lambda: messages(LIMITS.max_messages)),
        Row("messages-past", 400, CHAT, lambda: messages(LIMITS.max_messages + 1)),
        Row("messages-800k-x8", 400, CHAT, lambda: messages(800_000), count=8),
        Row("text-past", 400, CHAT, lambda: chat("<" * (full - 200))),
        Row("token-ids-past", 400, COMPLETE, lambda: completion([1000] * (values - 100))),
        Row("tokenize", 200, "/tokenize", lambda: {"prompt": "a " * (MOST_TOKENS // 2)}),
        Row("detokenize", 200, "/detokenize", lambda: {"tokens": [1000] * MOST_TOKENS}),
        Row("echo", 200, COMPLETE, lambda: echo(echoed // MANY, MANY)),
        Row("echo-long", 200, COMPLETE, lambda: echo(echoed // 16, 16)),
        Row("echo-past", 400, COMPLETE, lambda: echo(echoed // MANY + 1, MANY)),
        Row("logprobs", 200, CHAT, lambda: chat(n=MANY, logprobs=True, top_logprobs=20)),
        Row("logprobs-past", 400, CHAT, lambda: chat(logprobs=True, top_logprobs=21)),
        Row("bias", 200, CHAT, lambda: chat(n=MANY, logit_bias=bias, repetition_penalty=1.1)),
        Row("stops", 200, COMPLETE, lambda: stops(LIMITS.max_stop_strings)),
        Row("stops-past", 400, COMPLETE, lambda: stops(LIMITS.max_stop_strings + 1)),
        Row("choices", 200, CHAT, lambda: chat(n=MANY, max_tokens=30_000)),
        Row("choices-past", 400, CHAT, lambda: chat(n=MANY + 1)),
        Row("prompts", 200, COMPLETE, lambda: completion(prompts[:MANY])),
        Row("prompts-past", 400, COMPLETE, lambda: completion(prompts)),
        Row("image", 200, CHAT, lambda: chat(image(side, full * 3 // 4 - 2**18), n=MANY)),
        Row("image-past", 400, CHAT, lambda: chat(image(side + 1))),
        Row("images", 200, CHAT, lambda: chat(*(image(256, 0, n) for n in range(images)))),
        Row("images-past", 400, CHAT, lambda: chat(*[image(256)] * (images + 1))),
        Row("schema", 200, CHAT, lambda: formatted(schema(5000), n=MANY)),
        Row("schema-wide", 400, CHAT, lambda: formatted(schema(5000, required=False))),
        Row("schema-past", 400, CHAT, lambda: formatted(schema(7600))),
        Row("grammars-x100", 200, CHAT, lambda: patterns, count=100),
        Row("tools", 200, CHAT, lambda: tools(LIMITS.max_tools)),
        Row("tools-past", 400, CHAT, lambda: tools(LIMITS.max_tools + 1)),
        Row("requests-x3000", 429, CHAT, lambda: chat(max_tokens=500), count=3000, crowds=True),
    ]


def write_model(folder: Path) -> None:
    """Four narrow layers and a tower, for --load-format dummy. Any text has tokens in it."""
    config = qwen(layers=4, hidden=64, inner=128, heads=2, kv=1, values=2, tied=True)
    config |= {"vocab_size": VOCAB, "head_dim": 64, "linear_num_key_heads": 2}
    config |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "eos_token_id": VOCAB - 2}
    tower = {"depth": 2, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2}
    tower = VISION_4B["vision_config"] | tower | {"out_hidden_size": 64}
    config |= VISION_4B | {"image_token_id": VOCAB - 1, "vision_config": tower}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps({"max_pixels": 1024**2}))
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)

    letters = string.ascii_lowercase
    words = ("".join(each) for size in (2, 3, 4) for each in product(letters, repeat=size))
    merged = list(islice(words, VOCAB - 256 - 2))
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *merged]
    merges = [(word[:-1], word[-1]) for word in merged]
    tokenizer = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>", IMAGE_MARKER])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))

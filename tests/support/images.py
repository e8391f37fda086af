"""A small Qwen3.5 that sees, image files for it, and what `transformers` makes of both."""

import base64
import io
import json

import numpy as np
import torch
from PIL import Image
from tokenizers import Tokenizer
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from tests.support.checkpoints import VOCAB_SIZE, build_qwen, write_tokenizer
from tests.support.reference import load

MARKERS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
IMAGE_TOKEN = VOCAB_SIZE - 2
TEMPLATE = (
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\\n' }}"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ part.text if part.type == 'text' else MARKERS }}"
    "{% endfor %}{% endif %}{{ '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
).replace("MARKERS", repr("".join(MARKERS)))
PROCESSOR = {
    "size": {"shortest_edge": 16**2, "longest_edge": 64**2},
    "patch_size": 2,
    "merge_size": 2,
    "temporal_patch_size": 2,
    "image_mean": [0.5, 0.4, 0.3],
    "image_std": [0.3, 0.4, 0.5],
}


def build_seeing_qwen(folder, **overrides):
    tower = {"depth": 2, "hidden_size": 32, "num_heads": 2, "num_position_embeddings": 36}
    build_qwen(folder, vision=tower, **overrides)
    write_tokenizer(folder, VOCAB_SIZE - len(MARKERS), TEMPLATE)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(MARKERS)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"image_token_id": IMAGE_TOKEN}))
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    return folder


def noise(width, height, seed=0, channels=3):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, channels), np.uint8)
    return Image.fromarray(pixels.squeeze())


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def part(data):
    url = f"data:image/png;base64,{base64.b64encode(data).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def ask(client, *content, history=(), max_tokens=6, **fields):
    messages = [*history, {"role": "user", "content": list(content)}]
    body = {"messages": messages, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    body |= {"logprobs": True, "return_token_ids": True}
    return client.http.post("/v1/chat/completions", json=body | fields)


@torch.inference_mode()
def errors(folder, response, images, dtype=torch.float32, device="cpu"):
    """How far each logprob of a reply is from `transformers`', given these RGB images."""
    assert response.status_code == 200, response.text
    answer = response.json()
    prompt, choice = answer["prompt_token_ids"], answer["choices"][0]
    reply = choice["token_ids"]
    tokens = torch.tensor([prompt + reply[:-1]], device=device)
    inputs = Qwen2VLImageProcessorPil(**PROCESSOR)(images, return_tensors="pt").to(device)
    kinds = (tokens == IMAGE_TOKEN).int()
    kinds[:, len(prompt) :] = 0
    logits = load(folder, dtype, device)(tokens, mm_token_type_ids=kinds, **inputs).logits
    theirs = logits[0, len(prompt) - 1 :].float().log_softmax(-1)[range(len(reply)), reply].cpu()
    return theirs - torch.tensor([each["logprob"] for each in choice["logprobs"]["content"]])

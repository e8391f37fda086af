"""Small Qwen3.5 checkpoints with an MTP head that is often right, but not always.

Their next token depends mostly on the last one, which the head passes through as the model does.
"""

import json

import pytest

from tests.support.checkpoints import QWEN_EXPERTS, build_qwen

QUIET = 0.08  # each layer's result, beside the embedding

MTP_FLAGS = "--speculative-config", json.dumps({"method": "mtp"})
LOOKUP_FLAGS = "--speculative-config", json.dumps({"method": "ngram"})


def _stack_experts(tensors, module):
    """`save_pretrained` writes them one by one, and `transformers` reads a head's only stacked."""
    import torch

    count = sum(name.startswith(module) for name in tensors) // 3
    if f"{module}.0.up_proj.weight" in tensors:
        gate, up, down = (
            torch.stack([tensors.pop(f"{module}.{n}.{part}_proj.weight") for n in range(count)])
            for part in ("gate", "up", "down")
        )
        tensors |= {f"{module}.gate_up_proj": torch.cat([gate, up], 1), f"{module}.down_proj": down}


def add_head(folder):
    import torch
    from safetensors.torch import load_file, save_file

    tensors, noise = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(2)
    prefix = next(name for name in tensors if "embed_tokens" in name).partition("embed")[0]
    table = tensors[f"{prefix}embed_tokens.weight"]
    hidden = table.shape[1]
    quiet = QUIET * 3 / hidden**0.5
    for name, tensor in tensors.items():
        if any(part in name for part in (".o_proj", ".out_proj", ".down_proj")):
            tensor *= quiet

    # The model's last block, shuffled, so that the head is no copy of it.
    config = json.loads((folder / "config.json").read_text())
    last = f"{prefix}layers.{config.get('text_config', config)['num_hidden_layers'] - 1}."
    for name in [name for name in tensors if name.startswith(last)]:
        flat = tensors[name].flatten()
        shuffled = flat[torch.randperm(len(flat), generator=noise)].view_as(tensors[name])
        tensors[name.replace(last, "mtp.layers.0.")] = shuffled
    _stack_experts(tensors, "mtp.layers.0.mlp.experts")
    of_token, of_output = 0.2 * torch.randn((2, hidden), generator=noise)
    passing = torch.diag(table.std() / (1 + of_token))
    mixing = quiet * torch.randn((hidden, hidden), generator=noise) / hidden**0.5
    tensors["mtp.fc.weight"] = torch.cat([passing, mixing], dim=1)
    tensors["mtp.pre_fc_norm_embedding.weight"] = of_token
    tensors["mtp.pre_fc_norm_hidden.weight"] = of_output
    jitter = 0.03 * torch.randn(hidden, generator=noise)
    tensors["mtp.norm.weight"] = tensors[f"{prefix}norm.weight"] + jitter
    exact = {name: tensor.bfloat16().float() for name, tensor in tensors.items()}
    save_file(exact, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def build_with_head(folder, **overrides):
    return add_head(build_qwen(folder, tie_word_embeddings=False, **overrides))


HEAD_FORMS = ["experts apart", "experts stacked"]
HEAD_FORMS += [
    f"{kind}, {head} head" for kind in ("FP8", "4 bits") for head in ("plain", "rounded")
]


def store_head(form, folder, target):
    """A copy of a checkpoint in one of HEAD_FORMS, and a plain one with the same weights."""
    from safetensors.torch import load_file

    from tests.support import quantized

    def with_head_of(tensors, body):
        own = load_file(body / "model.safetensors")
        kept = {name: each for name, each in own.items() if not name.startswith("mtp.")}
        kept |= {name: each for name, each in tensors.items() if name.startswith("mtp.")}
        return quantized.copy_with(body, target / "mixed", kept)

    if form == "experts apart":  # as in Qwen3.5, whose other experts are stacked
        return with_head_of(quantized.tensors_of(folder), folder), folder
    if form == "experts stacked":
        return folder, folder
    kind, head = form.split(", ")
    writer = quantized.PUBLISHED[{"FP8": "qwen-fp8", "4 bits": "gptq-symmetric"}[kind]][1]
    stored, twin = writer(folder, target / "quantized")
    if head == "plain head":
        stored = with_head_of(load_file(twin / "model.safetensors"), stored)
    return stored, twin


def watch_drafts(driver, monkeypatch):
    """The logits of each step's drafts, by the tokens that they follow."""
    kernels = driver.engine.runner.ops
    seen, draft = {}, kernels.draft

    def watch(x, head, rough, out):
        (sequence,) = driver.scheduler.seated
        seen.setdefault(tuple(sequence.tokens), []).append(x[0] @ head.values.T)
        draft(x, head, rough, out)

    monkeypatch.setattr(kernels, "draft", watch)
    return seen


def draft_logits(folder, tokens, drafts):
    """What `transformers` makes of the head: the logits of each draft that follows `tokens`."""
    import torch
    import transformers
    from transformers.modeling_layers import MtpModel

    config = transformers.AutoConfig.from_pretrained(folder)
    text = config.get_text_config()
    text.num_mtp_layers, text.mtp_layer_types = 1, ["full_attention"]
    model = getattr(transformers, config.architectures[0]).from_pretrained(folder, config=config)
    head, ids, found = MtpModel.from_pretrained(model), torch.tensor([tokens]), []
    with torch.inference_mode():
        outputs = model.model(ids[:, :-1], use_cache=False).last_hidden_state
        for _ in range(drafts):
            length = ids.shape[1] - 1
            positions = torch.arange(1, length + 1)[None]
            mask = torch.full((length, length), -torch.inf).triu(1)[None, None]
            embeddings = head.embed_tokens(ids[:, 1:])
            rotation = head.rotary_emb(embeddings, positions.expand(3, 1, -1))
            last = head.layers[0](embeddings, outputs, rotation, mask, positions, None)[:, -1:]
            found.append(head.shared_head(last)[0, 0])
            ids = torch.cat([ids, found[-1].argmax()[None, None]], dim=1)
            outputs = torch.cat([outputs, last], dim=1)
    return torch.stack(found)


@pytest.fixture(scope="session")
def qwen_head_folder(tmp_path_factory):
    return build_with_head(tmp_path_factory.mktemp("qwen-head"))


@pytest.fixture(scope="session")
def qwen_moe_head_folder(tmp_path_factory):
    return build_with_head(tmp_path_factory.mktemp("qwen-moe-head"), **QWEN_EXPERTS)

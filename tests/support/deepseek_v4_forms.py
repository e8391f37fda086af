"""A small DeepSeek-V4 with an MTP head, copies in the published formats, and a plain head.

Baton's readers have no part in any of it.
"""

import json
import re

import torch
from safetensors.torch import load_file

from tests.support.deepseek_v4 import build_deepseek_v4
from tests.support.quantized import FP8, copy_with
from tests.support.reference import load

BLOCK = 32  # of FP8, where the published one has 128
QUIET = 0.03  # each layer's result, so that the head is often right
ROUTED = re.compile(r".*\.experts\.\d+\.w\d\.weight")
IN_FP8 = re.compile(r".*\.(w[123]|w[qo]_[ab]|attn\.wkv|[eh]_proj)\.weight")
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def build_with_head(parent, quiet=QUIET, **overrides):
    """The head's block is made of the model's window-only layer and scored experts, shuffled."""
    body = build_deepseek_v4(parent / "body", **{"moe_intermediate_size": 64} | overrides)
    tensors, noise = load_file(body / "model.safetensors"), torch.Generator().manual_seed(2)
    tensors = {n: t * quiet if re.search(r"\.(w2|wo_b)\.", n) else t for n, t in tensors.items()}
    for name, tensor in list(tensors.items()):
        if found := re.match(
            r"(?:layers\.0\.(?=(hc_)?attn)|layers\.1\.(?=(hc_)?ffn)|(?=hc_head))", name
        ):
            shuffled = tensor.flatten()[torch.randperm(tensor.numel(), generator=noise)]
            tensors[f"mtp.0.{name[found.end() :]}"] = shuffled.view_as(tensor)
    table = tensors["embed.weight"]
    hidden, size = table.shape[1], table.std()
    of_token, of_output, jitter = 0.2 * torch.randn((3, hidden), generator=noise)
    mixing = torch.randn((hidden, hidden), generator=noise) / hidden**0.5
    tensors |= {
        "mtp.0.enorm.weight": 1 + of_token,
        "mtp.0.hnorm.weight": 1 + of_output,
        "mtp.0.e_proj.weight": torch.diag(size / (1 + of_token)),
        "mtp.0.h_proj.weight": 0.15 * size * mixing,
        "mtp.0.norm.weight": tensors["norm.weight"] + jitter / 6,
    }
    return copy_with(body, parent / "headed", tensors, num_nextn_predict_layers=1)


def write_published(folder, target, release):
    """As "flash" or "base" is stored. Gives the copy, and a plain one with the same weights."""
    plain = load_file(folder / "model.safetensors")
    stored = dict(plain)
    for name in filter(IN_FP8.fullmatch, plain):
        write = _mxfp4 if release == "flash" and ROUTED.fullmatch(name) else _fp8
        stored[name], scales, plain[name] = write(plain[name])
        kind = torch.float8_e8m0fnu if release == "flash" else torch.float32
        stored[name.removesuffix("weight") + "scale"] = scales.to(kind)
    scheme = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0"}
    scheme |= {"activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]}
    config = {"quantization_config": scheme, "expert_dtype": "fp4" if release == "flash" else "fp8"}
    twin = target.with_name(f"{target.name}-plain")
    return copy_with(folder, target, stored, **config), copy_with(folder, twin, plain)


def _scales(weight, block, largest):
    """Powers of two that differ from block to block, and then one for each weight."""
    most = torch.nn.functional.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0]
    spare = torch.randint(2, most.shape, generator=torch.Generator().manual_seed(0))
    scales = ((most.clamp(min=1e-6) / largest).log2().ceil() + spare).exp2()
    return scales, torch.kron(scales, torch.ones(block))[: len(weight), : weight.shape[1]]


def _fp8(weight):
    scales, each = _scales(weight, (BLOCK, BLOCK), 448)
    codes = (weight / each).to(FP8)
    return codes, scales, codes.float() * each


def _mxfp4(weight):
    scales, each = _scales(weight, (1, 32), 6)
    codes = ((weight / each)[..., None] - E2M1).abs().argmin(-1)
    pairs = (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8).view(torch.int8)
    return pairs, scales, E2M1[codes] * each


class PlainHead:
    """The head as it is described, since `transformers` has none.

    Its block, its own collapse of the streams and its norm are those of a one-layer model there.
    """

    def __init__(self, folder, target):
        tensors = load_file(folder / "model.safetensors")
        self.own = {n.removeprefix("mtp.0."): t for n, t in tensors.items() if "mtp." in n}
        alone = {name: tensors[name] for name in ("embed.weight", "head.weight")}
        for name, tensor in self.own.items():
            if re.match("(hc_)?(attn|ffn)", name):
                alone[f"layers.0.{name}"] = tensor
            elif re.match("hc_head|norm", name):
                alone[name] = tensor
        one = {"num_hidden_layers": 1, "compress_ratios": [0], "num_hash_layers": 0}
        self.model, self.block = load(folder), load(copy_with(folder, target, alone, **one))
        self.eps = json.loads((folder / "config.json").read_text())["rms_norm_eps"]

    @torch.inference_mode()
    def draft_logits(self, tokens, drafts):
        """Of each draft that follows `tokens`."""
        ids, found = torch.tensor([tokens]), []
        streams = _run(self.model, ids[:, :-1])[1]
        for _ in range(drafts):
            embeddings = self.model.get_input_embeddings()(ids[:, 1:])
            joined = self._part("e", embeddings)[:, :, None] + self._part("h", streams)
            logits, after = _run(self.block, ids[:, 1:], joined)
            found.append(logits)
            ids = torch.cat([ids, logits.argmax()[None, None]], dim=1)
            streams = torch.cat([streams, after[:, -1:]], dim=1)
        return torch.stack(found)

    def _part(self, letter, x):
        normed = torch.rms_norm(x, x.shape[-1:], self.own[f"{letter}norm.weight"], self.eps)
        return normed @ self.own[f"{letter}_proj.weight"].T


def _run(model, ids, streams=None):
    """The last token's logits, and every token's last streams. `streams` replace the first ones."""
    seen, body = [], model.model
    with (
        body.hc_head.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs)),
        body.layers[0].register_forward_pre_hook(lambda *_: streams),
    ):
        return model(ids, use_cache=False, logits_to_keep=1).logits[0, 0], seen[0]

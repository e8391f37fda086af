"""Writes quantized copies of a small checkpoint, with each format's own library where it has one.

Each writer returns the copy's folder and that of a plain one with the weights that it stands for.
Baton's readers have no part in either.
"""

import json
import re
import shutil
from functools import cache, partial

import pytest
import torch
from safetensors.torch import load_file, save_file

FP8 = torch.float8_e4m3fn
PROJECTION = re.compile(
    r"(?!.*(visual|weights_proj)).*(_proj(_qkv|_z|_with_mqa)?|put_linear|\.wk|\.wq_b)\.weight$"
)


def copy_with(folder, target, tensors, **config):
    shutil.copytree(folder, target, ignore=shutil.ignore_patterns("*.safetensors*"))
    tensors = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    save_file(tensors, target / "model.safetensors", {"format": "pt"})
    fields = json.loads((target / "config.json").read_text()) | config
    (target / "config.json").write_text(json.dumps({k: v for k, v in fields.items() if v != ()}))
    return target


def tensors_of(folder):
    """With Qwen's experts one by one, as its quantized repositories have them."""
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        parent, _, last = name.rpartition(".")
        if not parent.endswith(".experts"):
            tensors[name] = tensor
            continue
        parts = ["gate_proj", "up_proj"] if last == "gate_up_proj" else [last]
        for index, expert in enumerate(tensor):
            for part, rows in zip(parts, expert.chunk(len(parts)), strict=True):
                tensors[f"{parent}.{index}.{part}.weight"] = rows
    return tensors


def _write_fp8(folder, target, scale_of, stored_as, **config):
    """`scale_of` gives a matrix's scales as they are stored, and then one for each weight."""
    stored, plain = tensors_of(folder), tensors_of(folder)
    for name in filter(PROJECTION.match, plain):
        stored[name + stored_as], each = scale_of(plain[name])
        stored[name] = (plain[name] / each).clamp(-448, 448).to(FP8)
        plain[name] = stored[name].float() * each
    twin = target.with_name(f"{target.name}-plain")
    return copy_with(folder, target, stored, **config), copy_with(folder, twin, plain)


def write_block_fp8(folder, target, size):
    """Qwen's: scales in bf16, and a list of exceptions that is wrong, as some are."""

    def scale_of(weight):
        largest = torch.nn.functional.max_pool2d(weight.abs()[None], size, ceil_mode=True)[0]
        scales = (largest / 448).bfloat16()
        each = torch.kron(scales.float(), torch.ones(size, size))
        return scales, each[: weight.shape[0], : weight.shape[1]]

    config = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    config |= {"weight_block_size": [size, size], "modules_to_not_convert": ["lm_head", "mlp.gate"]}
    return _write_fp8(folder, target, scale_of, "_scale_inv", quantization_config=config)


def write_stacked_fp8(folder, target):
    """Granite's, whose experts stay stacked, with a scale for each row."""

    def scale_of(weight):
        return (weight.abs().amax(-1, keepdim=True) / 448,) * 2

    weights = {"type": "float", "num_bits": 8, "strategy": "channel"}
    config = {"quant_method": "compressed-tensors", "format": "float-quantized"}
    config["config_groups"] = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return _write_fp8(folder, target, scale_of, "_scale", quantization_config=config)


def write_modelopt(folder, target, key_scale=0.02, value_scale=0.01):
    """One scale for a matrix, and a config.json that does not say so."""
    target, twin = _write_fp8(
        folder, target, lambda weight: (weight.abs().max() / 448,) * 2, "_scale"
    )
    tensors = {name: tensor.clone() for name, tensor in tensors_of(target).items()}
    for module in [name.removesuffix("weight") for name in tensors if PROJECTION.match(name)]:
        tensors[f"{module}input_scale"] = torch.tensor(0.1)
        for letter, scale in ("k", key_scale), ("v", value_scale):
            if module.endswith(f".{letter}_proj."):
                tensors[f"{module}{letter}_scale"] = torch.tensor(scale)
    save_file(tensors, target / "model.safetensors", {"format": "pt"})
    settings = {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
    (target / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    return target, twin


def _modules(tensors):
    """A tree of nn.Linear under the checkpoint's names, which is all that a quantizer needs."""
    root = torch.nn.Module()
    for name in filter(PROJECTION.match, tensors):
        *path, last, _ = name.split(".")
        parent = root
        for part in path:
            if not hasattr(parent, part):
                parent.add_module(part, torch.nn.Module())
            parent = getattr(parent, part)
        linear = torch.nn.Linear(*tensors[name].shape[::-1], bias=False)
        linear.weight.data = tensors[name].clone()
        parent.add_module(last, linear)
    return root


def write_compressed(folder, target, **weights):
    """`weights` are the fields of compressed-tensors' QuantizationArgs."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    tensors = tensors_of(folder)
    root, group = _modules(tensors), {"targets": ["Linear"], "weights": weights}
    apply_quantization_config(root, QuantizationConfig(config_groups={"group_0": group}))
    for linear in (each for each in root.modules() if isinstance(each, torch.nn.Linear)):
        rows, columns = linear.weight_scale.shape
        blocks = linear.weight.data.unflatten(1, (columns, -1)).unflatten(0, (rows, -1))
        scheme = linear.quantization_scheme.weights
        scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), scheme)
        linear.weight_scale.data = scale
        if hasattr(linear, "weight_zero_point"):
            linear.weight_zero_point.data = zero
    compressor = ModelCompressor.from_pretrained_model(root)
    compressor.compress_model(root)
    others = {name: tensor for name, tensor in tensors.items() if not PROJECTION.match(name)}
    copy_with(folder, target, others | root.state_dict())
    compressor.update_config(str(target))
    compressor.decompress_model(root)
    plain = {name: each.float() for name, each in root.state_dict().items() if name in tensors}
    return target, copy_with(folder, target.with_name(f"{target.name}-plain"), others | plain)


def write_packed(folder, target, method, group=32, symmetric=False, shuffled=False, qwens=False):
    """GPTQ or AWQ, packed by auto-round from weights that lie exactly on a 4-bit grid.

    `shuffled` is GPTQ's desc_act. `qwens` stores zeros of 8, and leaves all but the MLPs plain.
    """
    from auto_round.export.export_to_awq.utils import WQLinear_GEMM
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    stored, plain, draw = tensors_of(folder), tensors_of(folder), torch.Generator()
    for name in filter(PROJECTION.match, plain):
        if qwens and re.search("attn|shared_expert", name):
            continue
        (outputs, inputs), module = plain[name].shape, name.removesuffix("weight")
        order = torch.randperm(inputs, generator=draw.manual_seed(inputs))
        order = order if shuffled else torch.arange(inputs)
        groups = plain[name][:, order].unflatten(1, (-1, group))
        # auto-round's symmetric scales take the sign of the largest weight.
        largest = groups.gather(2, groups.abs().argmax(2, keepdim=True))
        scales = (largest / -8 if symmetric else largest.abs() / 7).half().float()
        zeros = torch.randint(6, 10, scales.shape, generator=draw) * (not symmetric) + 8 * symmetric
        linear = torch.nn.Linear(inputs, outputs, bias=False)
        steps = ((groups / scales).round() + zeros).clamp(0, 15) - zeros
        linear.weight.data = (steps * scales).flatten(1)
        plain[name] = linear.weight.data[:, order.argsort()]
        scales, zeros = scales[..., 0], zeros[..., 0]
        if method == "awq":
            packed = WQLinear_GEMM.from_linear(linear, 4, group, scales=scales.T, zeros=zeros.T)
        else:
            packed = QuantLinear(4, group, inputs, outputs, bias=False, g_idx=True)
            packed.pack(linear, scales, zeros)
            packed.qzeros += 0x11111111 * qwens
            if shuffled:
                # The file has the columns in their own order, and each one's group in g_idx.
                nibbles = packed.qweight[:, None] >> torch.arange(0, 32, 4)[:, None] & 15
                nibbles = nibbles.flatten(0, 1)[order.argsort()].unflatten(0, (-1, 8))
                packed.qweight = (nibbles << torch.arange(0, 32, 4)[:, None]).sum(1).int()
                packed.g_idx = packed.g_idx[order.argsort()]
                stored[f"{module}bias"] = torch.zeros(outputs)  # as AutoGPTQ saves
        del stored[name]
        stored |= packed.state_dict(prefix=module)
    config = {"quant_method": method, "bits": 4, "group_size": group}
    config |= {"sym": symmetric, "desc_act": shuffled} if method == "gptq" else {"version": "gemm"}
    if qwens:
        config["dynamic"] = {"lm_head": {}, "-:.*attn.*": {}, "-:.*shared_expert.*": {}}
    twin = target.with_name(f"{target.name}-plain")
    return copy_with(folder, target, stored, quantization_config=config), copy_with(
        folder, twin, plain
    )


FP8_ARGS, INT4_ARGS = {"type": "float", "num_bits": 8}, {"type": "int", "num_bits": 4}
BY_BLOCK = {"strategy": "block", "block_structure": [32, 32]}
BY_GROUP = {"strategy": "group", "group_size": 32}
# By name: the family of the small checkpoint, and its writer.
PUBLISHED = {
    "qwen-fp8": ("qwen_moe", partial(write_block_fp8, size=32)),
    "qwen-fp8-dense": ("qwen", partial(write_block_fp8, size=128)),
    "qwen-fp8-mamba": ("bamba", partial(write_block_fp8, size=48)),
    "ct-fp8-rows": ("qwen3_moe", partial(write_compressed, **FP8_ARGS, strategy="channel")),
    "ct-fp8-blocks": ("qwen", partial(write_compressed, **FP8_ARGS, **BY_BLOCK)),
    "ct-fp8-stacked": ("granite_moe", write_stacked_fp8),
    "ct-w4-symmetric": ("llama", partial(write_compressed, **INT4_ARGS, **BY_GROUP)),
    "ct-w4": ("qwen_moe", partial(write_compressed, **INT4_ARGS, **BY_GROUP, symmetric=False)),
    "gptq": ("llama", partial(write_packed, method="gptq")),
    "gptq-symmetric": ("qwen", partial(write_packed, method="gptq", symmetric=True)),
    "gptq-qwen": ("qwen_moe", partial(write_packed, method="gptq", symmetric=True, qwens=True)),
    "gptq-desc-act": ("llama", partial(write_packed, method="gptq", shuffled=True)),
    "awq": ("qwen_moe", partial(write_packed, method="awq")),
    "modelopt": ("llama", write_modelopt),
    "modelopt-nemotron": ("nemotron_latent", write_modelopt),
    "ct-w4-nemotron": ("nemotron", partial(write_compressed, **INT4_ARGS, **BY_GROUP)),
}


@pytest.fixture(scope="session")
def published(request, tmp_path_factory):
    """From a name in PUBLISHED to its folder and its plain twin's."""

    @cache
    def write(name):
        family, writer = PUBLISHED[name]
        return writer(
            request.getfixturevalue(f"{family}_folder"), tmp_path_factory.mktemp(name) / "q"
        )

    return write

"""A model in `transformers`, with the weights that Baton's quantized ones stand for."""

from collections import defaultdict
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from baton.kernels.matrix import FP8_MAX, Matrix, to_fp8
from baton.kernels.reference.windowed import as_in_fp8
from baton.layers.attention import Attention
from baton.layers.mla import LatentAttention
from baton.loading.config import read_config
from baton.loading.formats import Shape
from baton.loading.source import ModelSource
from baton.loading.tensors import UNNEEDED, StoredTensors, short_name
from baton.loading.weights import Weights
from baton.models.load import load_model
from baton.models.model import Model
from baton.parallel.rank import Rank


class Reference:
    def __init__(self, source: ModelSource, device: torch.device) -> None:
        self._source = source
        self._device = device
        self.fp8_pages = source.options.kv_cache_dtype != "auto"
        # Baton's quantized matrices by module, and then by their place in a stack.
        self._matrices: dict[str, dict[int | None, Matrix]] = defaultdict(dict)
        self._page_scales: list[tuple[float, float]] = []
        self._latent_scales: list[float] = []
        self._read_with_baton()

    def original(self, dtype: torch.dtype = torch.float32) -> Any:
        """Of a checkpoint that is quantized only as it loads: the model before that."""
        return self._build(dtype, self._source.folder)

    def load(self, dtype: torch.dtype, rounding: bool = False) -> Any:
        """With `rounding`, it also rounds to FP8 what a worker may: pages, and a prefill's rows."""
        if self._matrices:
            model = self._build(dtype, None, state_dict=self._dequantized(dtype))
        else:
            model = self.original(dtype)
        if rounding and dtype != torch.float32:
            for name, module in model.named_modules():
                if (own := self._matrices.get(short_name(name), {}).get(None)) and own.bits == 8:
                    module.register_forward_pre_hook(_round_rows)
        if rounding and self.fp8_pages and self._latent_scales:
            layers = [module for module in model.modules() if hasattr(module, "kv_a_layernorm")]
            for layer, scale in zip(layers, self._latent_scales, strict=True):
                _round_latents(layer, scale)
        elif rounding and self.fp8_pages and model.config.model_type == "deepseek_v4":
            _round_entries(model)
        elif rounding and self.fp8_pages:
            layers = [module for module in model.modules() if hasattr(module, "k_proj")]
            scales = dict(zip(layers, self._page_scales, strict=True))
            transformers.AttentionInterface.register("fp8_pages", partial(_attend, scales))
            layers[0].config._attn_implementation = "fp8_pages"
        return model

    def _read_with_baton(self) -> None:
        def keep(weights: Weights, module: str, shape: Shape) -> None:
            own, index = (
                self._matrices[weights.prefix + module],
                weights.stacked and weights.stacked[0],
            )
            if index not in own:
                own[index] = replace(weights, watcher=None).matrix(module, shape)

        if self.fp8_pages or self._source.scheme or self._source.rounding or self._has_fp8:
            model = load_model(self._source, torch.device("cpu"), torch.float32, Rank(), keep)
            self._page_scales = _page_scales(model)
            latent = (layer for layer in model.body.layers if isinstance(layer, LatentAttention))
            self._latent_scales = [layer.spec.page_scale for layer in latent]

    @cached_property
    def _stored(self) -> StoredTensors:
        return StoredTensors(self._source.weight_files)

    @property
    def _has_fp8(self) -> bool:
        return any(name.endswith(("weight_scale", "weight_scale_inv")) for name in self._stored)

    def _dequantized(self, dtype: torch.dtype) -> dict[str, Tensor]:
        """By the checkpoint's own names."""
        stored, tensors = self._stored, {}
        for name in stored:
            full, (parent, _, last) = stored.full_name(name), name.rpartition(".")
            if name in self._matrices:  # a stack whose name has no `.weight`
                tensors[full] = self._widened(name, dtype)
            elif parent in self._matrices and last != "bias":
                if (weight := full.removesuffix(last) + "weight") not in tensors:
                    tensors[weight] = self._widened(parent, dtype)
            elif not name.endswith(UNNEEDED) and name.partition("_scale")[0] not in self._matrices:
                tensors[full] = stored.peek(name)
        return tensors

    def _widened(self, module: str, dtype: torch.dtype) -> Tensor:
        own = self._matrices[module]
        widened = [matrix.widened(dtype) for matrix in own.values()]
        return widened[0] if None in own else torch.stack(widened)

    def _build(self, dtype: torch.dtype, folder: object, **more: Any) -> Any:
        family = getattr(transformers, self._source.architecture)
        fields = _unquantized(self._source.config)
        if "text_config" in fields:
            fields["text_config"] = _unquantized(fields["text_config"])
        config = read_config(family.config_class.__name__, fields)
        model = family.from_pretrained(folder, config=config, dtype=dtype, **more)
        return with_norms_in_its_dtype(model).to(self._device).eval()


def with_norms_in_its_dtype(model: Any) -> Any:
    """In `transformers` 5.17, DeepSeek-V4's norms give float32, which its 16-bit layers refuse."""
    for module in model.modules():
        if type(module).__name__ == "DeepseekV4RMSNorm":
            module.register_forward_hook(lambda _, inputs, x: x.to(inputs[0].dtype))
    return model


def compare(before: Tensor, after: Tensor) -> tuple[float, float]:
    """Of logprobs, [positions, vocabulary]: the mean KL divergence, and the top-1 agreement."""
    divergence = (before.exp() * (before - after)).sum(-1).mean()
    return float(divergence), float((before.argmax(-1) == after.argmax(-1)).float().mean())


def _unquantized(config: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in config.items() if name != "quantization_config"}


def _page_scales(model: Model) -> list[tuple[float, float]]:
    specs = (layer.spec for layer in model.body.layers if isinstance(layer, Attention))
    return [(spec.key_scale, spec.value_scale) for spec in specs]


def _rounded(x: Tensor, scale: Tensor | float) -> Tensor:
    return (to_fp8(x.float() / scale).float() * scale).to(x.dtype)


def _round_rows(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    (x,) = inputs
    return _rounded(x, x.abs().amax(-1, keepdim=True).float().clamp(min=1e-30) / FP8_MAX)


def _round_latents(layer: Any, scale: float) -> None:
    """Keys are rounded before RoPE here, and after it in the pages, which costs as much."""

    def round_from(first: int, scale: float, _: nn.Module, __: object, x: Tensor) -> Tensor:
        return torch.cat([x[..., :first], _rounded(x[..., first:], scale)], dim=-1)

    layer.kv_a_layernorm.register_forward_hook(partial(round_from, 0, scale))
    layer.kv_a_proj_with_mqa.register_forward_hook(partial(round_from, layer.kv_lora_rank, scale))
    if indexer := getattr(layer, "indexer", None):
        indexer.k_norm.register_forward_hook(partial(round_from, 0, 1.0))


def _round_entries(model: Any) -> None:
    """RoPE comes later, but turns no channel that is rounded. The indexer's keys have had it."""
    for name, module in model.named_modules():
        if name.endswith(("self_attn.kv_norm", "compressor.kv_norm")):
            module.register_forward_hook(
                lambda _, __, x: as_in_fp8(x, model.config.qk_rope_head_dim)
            )
        elif name.endswith("indexer.scorer"):
            module.register_forward_pre_hook(lambda _, x: (x[0], _rounded(x[1], 1.0), *x[2:]))


def _attend(
    scales: dict[nn.Module, tuple[float, float]],
    layer: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *more: Any,
    **options: Any,
) -> Any:
    key_scale, value_scale = scales[layer]
    k, v = _rounded(k, key_scale), _rounded(v, value_scale)
    return sdpa_attention_forward(layer, q, k, v, *more, **options)

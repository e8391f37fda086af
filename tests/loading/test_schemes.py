import json

import pytest

from baton.errors import SetupError
from baton.loading.schemes import Format, read_scheme, scheme_on_load
from baton.loading.source import resolve
from baton.options import ModelOptions
from benchmarks.shapes import SHAPES

FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "GEMM"}
W4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32}


def compressed(weights, form="pack-quantized", **more):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": groups} | more


def scheme(fields):
    return read_scheme("it", [{}, {"quantization_config": fields}], {})


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": "mxfp4"}, "mxfp4"),
        ({"bits": 4, "group_size": 64}, "an unnamed method"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "modelopt with quant_algo=NVFP4"),
        (FP8 | {"fmt": "e5m2"}, "fp8 with fmt=e5m2"),
        (GPTQ | {"bits": "4"}, "gptq with bits='4'"),
        (GPTQ | {"bits": 8}, "gptq with bits=8"),
        (GPTQ | {"checkpoint_format": "marlin"}, "gptq with format=marlin"),
        (GPTQ | {"dynamic": {"+:.*down_proj": {"bits": 8}}}, "gptq with bits=8"),
        (GPTQ | {"dynamic": {"+:.*down_proj": {"sym": False}}}, "gptq with sym=False"),
        (AWQ | {"version": "gemv"}, "awq with version=gemv"),
        (compressed(W4 | {"num_bits": 8}), "compressed-tensors with num_bits=8"),
        (compressed(W4, "int-quantized"), "compressed-tensors with format=int-quantized"),
        (compressed({"type": "float"}, "nvfp4-pack-quantized"), "format=nvfp4-pack-quantized"),
        (compressed(W4, transform_config={"config_groups": {"u": {}}}), "with transforms"),
        (compressed(W4, sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
    ],
)
def test_any_other_format_is_refused_by_name(fields, name):
    with pytest.raises(SetupError, match=f"it is quantized with .*{name}, which"):
        scheme(fields)


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        (compressed(W4, kv_cache_scheme={"type": "int", "num_bits": 8}), "int8"),
        (compressed(W4, kv_cache_scheme={"type": "float", "num_bits": 4}), "float4"),
        ({"quant_method": "modelopt", "kv_cache_quant_algo": "NVFP4"}, "NVFP4"),
        (compressed(W4, kv_cache_scheme={"type": "float", "num_bits": 8}), None),
        (compressed(W4, kv_cache_scheme=None), None),
        ({"quant_method": "modelopt", "kv_cache_scheme": "FP8"}, None),
    ],
)
def test_fp8_pages_are_refused_where_the_scales_are_another_formats(tmp_path, fields, name):
    config = SHAPES["llama-3.1-8b"] | {"quantization_config": fields}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert resolve(ModelOptions(model=str(tmp_path)), weights=False).scheme
    fp8 = ModelOptions(model=str(tmp_path), kv_cache_dtype="fp8")
    if name:
        with pytest.raises(SetupError, match=f"scales for {name}, not .* drop --kv-cache-dtype"):
            resolve(fp8, weights=False)
    else:
        assert resolve(fp8, weights=False).scheme


def test_modelopts_own_file_counts_where_the_config_is_silent():
    with pytest.raises(SetupError, match="quant_algo=MIXED_PRECISION"):
        read_scheme("it", [{}], {"quantization": {"quant_algo": "MIXED_PRECISION"}})


@pytest.mark.parametrize(
    "fields", ["fp8", FP8 | {"weight_block_size": 128}, GPTQ | {"dynamic": {"-:(": {}}}]
)
def test_settings_that_make_no_sense_get_one_line(fields):
    with pytest.raises(SetupError, match="Cannot read the quantization settings of it"):
        scheme(fields)


@pytest.mark.parametrize(
    "fields",
    [
        FP8 | {"modules_to_not_convert": ["mlp.gate", "model.language_model.layers.0"]},
        compressed(W4, ignore=["re:.*mlp.gate$", r"re:model\.layers\.0\..*"]),
        GPTQ | {"dynamic": {"-:.*gate$": {}, r"-:.*layers\.0\.": {}}},
        {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["*.gate", "model.layers.0.*"]},
    ],
)
def test_leaving_out_the_router_does_not_leave_out_the_gate_projection(fields):
    names = "layers.1.mlp.gate", "layers.0.mlp.up_proj", "layers.1.mlp.gate_up_proj", "layers.10.o"
    assert [bool(scheme(fields).format_of(name)) for name in names] == [False, False, True, True]


def test_a_group_that_names_its_modules_goes_before_one_that_names_a_class():
    fields = compressed(W4)
    weights = {"type": "float", "num_bits": 8, "strategy": "block", "block_structure": [128, 128]}
    own = {"targets": ["re:.*self_attn.*"], "weights": weights, "format": "float-quantized"}
    fields["config_groups"]["group_1"] = own
    assert scheme(fields).format_of("layers.0.self_attn.q_proj") == Format(8, 128, 128)
    assert scheme(fields).format_of("layers.0.mlp.up_proj") == Format(4, 1, 32)


def test_the_flag_may_repeat_a_checkpoints_format_but_not_change_it():
    assert scheme_on_load("it", scheme(FP8), "fp8") is None
    with pytest.raises(SetupError, match="already quantized with awq: drop --quantization fp8"):
        scheme_on_load("it", scheme(AWQ), "fp8")

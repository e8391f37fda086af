import pytest

from tests.support.checkpoints import build_llama, build_qwen

# The heads of Qwen3.5-4B and of Llama-3.1-8B, on a narrow and shallow body.
QWEN = {
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
LLAMA = {
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
}


@pytest.fixture(scope="session")
def wide_qwen(tmp_path_factory):
    return build_qwen(tmp_path_factory.mktemp("wide-qwen"), **QWEN)


@pytest.fixture(scope="session")
def wide_llama(tmp_path_factory):
    return build_llama(tmp_path_factory.mktemp("wide-llama"), **LLAMA)


@pytest.fixture(scope="session")
def long_qwen(tmp_path_factory):
    """With few heads and none shared, so that the fp32 reference fits at 64k tokens."""
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    heads |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    folder = tmp_path_factory.mktemp("long-qwen")
    return build_qwen(folder, **QWEN | heads, max_position_embeddings=1 << 17)

"""DeepSeek-V4's experts: chosen by the token's id or by score, and clamped."""

from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from transformers import DeepseekV4Config
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4SparseMoeBlock

from baton.errors import SetupError
from baton.kernels import reference
from baton.kernels.interface import Norm, Normed
from baton.layers.experts import Experts, ExpertsConfig
from baton.layers.mlp import MLPConfig
from baton.layers.residual import Residual
from baton.layers.routing import softplus_routing
from baton.loading.tensors import StoredTensors
from baton.loading.weights import Weights
from baton.parallel.rank import Rank
from tests.kernels.harness import DEVICE, DTYPE, ON_GPU, THOROUGH, assert_close

HIDDEN, INNER, VOCAB, LIMIT = 32, 16, 6, 0.7


def layers(folder, kind, table=None):
    """That of `transformers`, and Baton's from its tensors."""
    torch.manual_seed(0)
    config = DeepseekV4Config(
        **{"hidden_size": HIDDEN, "moe_intermediate_size": INNER, "vocab_size": VOCAB},
        **{"n_routed_experts": 3, "num_experts_per_tok": 2, "swiglu_limit": LIMIT},
        **{"num_hidden_layers": 1, "mlp_layer_types": [kind], "experts_implementation": "eager"},
    )
    theirs = DeepseekV4SparseMoeBlock(config, 0).requires_grad_(False)
    for name, tensor in theirs.state_dict().items():
        if "tid2eid" in name:
            tensor.copy_(torch.randint(3, tensor.shape) if table is None else table)
        else:
            tensor.copy_(torch.randn(tensor.shape).mul(HIDDEN**-0.5).to(DTYPE))
    save_file(theirs.state_dict(), file := folder / "model.safetensors")
    weights = Weights(StoredTensors([file]), DEVICE, DTYPE, Rank())
    mlp, hashed = MLPConfig(HIDDEN, INNER, limit=LIMIT), VOCAB * (kind == "hash_moe")
    own = ExpertsConfig(3, 2, mlp, softplus_routing(config), shared=mlp, hashed_vocab=hashed)
    norm = Norm(torch.ones(HIDDEN, device=DEVICE), 0.0)
    ours = Experts(own, weights, norm, weights.at("shared_experts"))
    weights.stored.check_all_read()
    return theirs.to(DEVICE), ours


def check(cuda, theirs, ours, rows, adapter=None):
    x = (torch.randint(2, (rows, HIDDEN), device=DEVICE) * 2 - 1).to(DTYPE)  # a norm keeps them
    batch = SimpleNamespace(token=torch.randint(VOCAB, (rows,), device=DEVICE).int())
    exact = theirs(x[None].float(), batch.token)[0]
    for ops in reference, cuda:
        first = Normed(x.clone(), ours.norm, adapter=adapter)
        ours.forward(Residual(first, [ours.norm], 1.0, Rank(), ops), batch, {}, ops)
        assert_close(first.values - x, exact, narrow=True)


@pytest.mark.parametrize("rows", [1, 40, 700] if ON_GPU else [1, pytest.param(5, marks=THOROUGH)])
@pytest.mark.parametrize("kind", ["hash_moe", "moe"])
def test_both_kinds_of_kernel_match_transformers(cuda, tmp_path, kind, rows):
    check(cuda, *layers(tmp_path, kind), rows)


@pytest.mark.parametrize("rows", [pytest.param(9, marks=THOROUGH)])
def test_a_table_may_name_one_expert_twice(cuda, tmp_path, rows):
    """As an untrained one does. That expert's pairs outnumber the rows, and must not spill over."""
    check(cuda, *layers(tmp_path, "hash_moe", torch.tensor(2)), rows)


@pytest.mark.parametrize("rows", [pytest.param(2, marks=THOROUGH)])
def test_the_shared_expert_is_clamped_in_a_step_with_adapters_too(cuda, tmp_path, rows):
    check(cuda, *layers(tmp_path, "hash_moe"), rows, adapter=torch.zeros(rows))


@pytest.mark.parametrize("expert", [-1, 3])
def test_a_table_that_names_a_missing_expert_is_refused(tmp_path, expert):
    with pytest.raises(SetupError, match="tid2eid names experts beyond the 3"):
        layers(tmp_path, "hash_moe", torch.tensor(expert))


def test_other_scores_are_refused():
    with pytest.raises(SetupError, match="scoring_func=softmax"):
        softplus_routing(DeepseekV4Config(scoring_func="softmax"))

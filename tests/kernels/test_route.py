from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3TopkRouter

from baton.errors import SetupError
from baton.kernels.interface import Norm, Normed
from baton.kernels.matrix import Matrix
from baton.kernels.mlp import ExpertsSpec, ExpertStack
from baton.kernels.reference.experts import expert_shares
from baton.layers.routing import load_bias, load_router, sigmoid_routing
from baton.loading.tensors import StoredTensors
from baton.loading.weights import Weights
from baton.parallel.rank import Rank
from tests.kernels.harness import DEVICE, DTYPE, ON_GPU

HIDDEN = 48
# (experts, per token, groups, top groups, renormalize)
CASES = {
    "nemotron": (128, 6, 1, 1, True),
    "deepseek": (256, 8, 8, 4, True),
    "odd": (15, 3, 3, 2, False),
}


def config_of(routed, per_token, groups, top_groups, renormalize):
    return SimpleNamespace(
        hidden_size=HIDDEN,
        num_local_experts=routed,
        num_experts_per_tok=per_token,
        n_group=groups,
        topk_group=top_groups,
        norm_topk_prob=renormalize,
        routed_scaling_factor=2.5,
    )


def routers(folder, config, dtype):
    """That of `transformers`, and Baton's from its tensors, with one shared expert."""
    torch.manual_seed(0)
    routed, theirs = config.num_local_experts, DeepseekV3TopkRouter(config).requires_grad_(False)
    theirs.weight.normal_(std=HIDDEN**-0.5)
    theirs.e_score_correction_bias.normal_(-0.8, 0.1)  # so that some sums are negative
    file = folder / "model.safetensors"
    save_file({f"gate.{name}": each for name, each in theirs.state_dict().items()}, file)
    weights, routing = (
        Weights(StoredTensors([file]), DEVICE, dtype, Rank()),
        sigmoid_routing(config),
    )
    router = load_router(weights, {"gate": routed}, HIDDEN, routing)
    stacks = [ExpertStack(0, *[Matrix(torch.empty(routed + 1, 0, 0))] * 2)]
    bias = load_bias(weights, "gate", routed, routing)
    spec = ExpertsSpec(routed, config.num_experts_per_tok, routing, False, router, stacks, bias)
    return theirs.to(DEVICE), spec


def signs(rows, dtype):
    """Rows that a norm leaves exactly as they are."""
    return (torch.randint(2, (rows, HIDDEN), device=DEVICE) * 2 - 1).to(dtype)


def expected(theirs, x):
    _, weights, chosen = theirs(x)
    shares = weights.new_zeros((len(x), len(theirs.weight) + 1)).scatter_(1, chosen, weights)
    shares[:, -1] = 1
    return shares


def routed_by_kernels(spec, x):
    from baton.kernels.cuda.route import route

    return route(Normed(x, Norm(torch.ones(HIDDEN, device=DEVICE), 0.0)), spec)[1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("case", CASES)
def test_the_reference_routes_as_transformers_does_in_float32(tmp_path, case, dtype):
    theirs, spec = routers(tmp_path, config_of(*CASES[case]), dtype)
    x = signs(20, dtype)
    torch.testing.assert_close(expert_shares(x, spec), expected(theirs, x), atol=2e-5, rtol=0)


@pytest.mark.parametrize("rows", [1, 32] if ON_GPU else [1, 5])
@pytest.mark.parametrize("case", CASES)
def test_the_kernels_route_as_transformers_does(tmp_path, case, rows):
    theirs, spec = routers(tmp_path, config_of(*CASES[case]), DTYPE)
    if not ON_GPU:  # two terms, as a 16-bit model has
        spec.router = torch.cat([spec.router * 0.75, spec.router * 0.25])
    x = signs(rows, DTYPE)
    routes, exact = routed_by_kernels(spec, x), expected(theirs, x)
    shares = torch.zeros_like(exact).scatter_(1, routes.experts.long(), routes.shares)
    torch.testing.assert_close(shares, exact, atol=2e-5, rtol=0)


def test_the_last_bits_of_a_large_bias_decide(tmp_path):
    _, spec = routers(tmp_path, config_of(*CASES["nemotron"]), DTYPE)
    spec.router.zero_()
    spec.bias = 60 + torch.arange(128, device=DEVICE) * 2.0**-18
    assert routed_by_kernels(spec, signs(1, DTYPE)).experts[0, :3].tolist() == [127, 126, 125]


def test_a_padding_row_chooses_experts_that_exist_and_differ(tmp_path):
    _, spec = routers(tmp_path, config_of(*CASES["odd"]), DTYPE)
    spec.bias.zero_()
    routes = routed_by_kernels(spec, signs(1, DTYPE) * torch.nan)
    assert routes.experts.tolist() == [[0, 1, 2, 15]]


@pytest.mark.parametrize("groups", [(5, 2), (4, 1), (4, 5), (16, 8), (0, 0), (None, None)], ids=str)
def test_groups_that_do_not_suit_the_experts_are_refused(groups):
    with pytest.raises(SetupError, match="cannot choose 6 of 16 experts"):
        sigmoid_routing(config_of(16, 6, *groups, True))

"""A test model proves nothing unless losing any part of its state breaks the match."""

import pytest
import torch
from safetensors import safe_open

from tests.support import reference
from tests.support.checkpoints import build_llama

PROMPT = reference.random_prompt(200)


def shift(folder, damage):
    """How far the next logprobs move when `damage` is done to the state after the prompt."""
    model = reference.load(folder)

    def continuation(act):
        with torch.inference_mode():
            state = model(torch.tensor([PROMPT]), use_cache=True).past_key_values
            for layer in state.layers:
                act(layer)
            return model(torch.tensor([[500]]), past_key_values=state).logits.log_softmax(-1)

    return float((continuation(damage) - continuation(lambda layer: None)).abs().mean())


def zero(layer, name):
    states = getattr(layer, name, None)
    for tensor in states.values() if isinstance(states, dict) else [states]:
        if tensor is not None:
            tensor.zero_()


@pytest.mark.filterwarnings("ignore:.*past_key_values")
class TestLostState:
    @pytest.mark.parametrize("part", ["recurrent_states", "conv_states"])
    def test_zeroing_a_part_of_the_slot_breaks_the_match(self, qwen_folder, part):
        assert shift(qwen_folder, lambda layer: zero(layer, part)) > 50 * reference.TOLERANCE

    @pytest.mark.parametrize("name", ["qwen_folder", "llama_folder"])
    def test_zeroing_one_page_breaks_the_match(self, request, name):
        def zero_page(layer):
            if getattr(layer, "keys", None) is not None:
                layer.keys[:, :, 16:32] = layer.values[:, :, 16:32] = 0

        assert shift(request.getfixturevalue(name), zero_page) > 10 * reference.TOLERANCE


def test_the_recurrent_state_remembers_the_start_of_a_prompt(qwen_folder):
    def state(prompt):
        with torch.inference_mode():
            output = reference.load(qwen_folder)(torch.tensor([prompt]), use_cache=True)
        states = output.past_key_values.layers[0].recurrent_states
        return states[0] if isinstance(states, dict) else states

    one, other = state(PROMPT), state(reference.random_prompt(10) + PROMPT[10:])
    assert (one - other).norm() > 0.01 * one.norm()


def test_llamas_rope_scaling_shows_in_a_short_prompt(llama_folder, tmp_path):
    unscaled = build_llama(tmp_path, rope_parameters={"rope_type": "default", "rope_theta": 5e5})
    reply = reference.greedy(unscaled, PROMPT[:40], 4)
    logprobs = reference.score(unscaled, PROMPT[:40], reply)
    reference.assert_matches(unscaled, PROMPT[:40], reply, logprobs)
    with pytest.raises(AssertionError):
        reference.assert_matches(llama_folder, PROMPT[:40], reply, logprobs)


def test_qwens_tensors_are_named_as_in_the_published_checkpoint(qwen_folder, pytestconfig):
    listing = pytestconfig.rootpath / "../shared/models/qwen3.5-4b/tensors.tsv"
    if not listing.exists():
        pytest.skip("needs the published checkpoint's tensor names in ../shared")

    def kinds(names):
        return {".".join(part for part in name.split(".") if not part.isdigit()) for name in names}

    published = [line.split()[0] for line in listing.read_text().splitlines()]
    with safe_open(qwen_folder / "model.safetensors", "pt") as ours:
        assert kinds(ours.keys()) == kinds(n for n in published if not n.startswith("mtp."))

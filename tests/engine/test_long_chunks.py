"""A step with a long chunk leaves the CUDA graphs only where a layer gains by that."""

import pytest

from baton.engine import packer
from baton.kernels.batch import Shape
from baton.layers import mla
from tests.engine.driver import Driver
from tests.support.reference import assert_matches, random_prompt


@pytest.mark.thorough
@pytest.mark.parametrize(("family", "replayed"), [("kimi", [5, 1]), ("glm_dsa", [40, 5, 1])])
def test_only_dense_latent_attention_takes_a_step_out_of_its_graph(
    family, replayed, request, monkeypatch
):
    monkeypatch.setattr(packer, "LONG_CHUNK_PAIRS", 100)
    monkeypatch.setattr(mla, "EXPANDING_TOKENS", 30)
    folder, prompt, keys = request.getfixturevalue(f"{family}_folder"), random_prompt(45), []
    driver = Driver(folder, max_num_batched_tokens=40, overlap=False)
    driver.engine.runner.graphs.run = lambda key, work: (keys.append(key), work())
    reply = driver.generate(prompt, 2)
    assert [key.tokens for key in keys if isinstance(key, Shape)] == replayed
    assert_matches(folder, prompt, reply.tokens, reply.logprobs)

import re

import pytest

from baton.errors import SetupError
from baton.options import EngineOptions, ModelOptions
from baton_launcher.options import FleetOptions, LogOptions, VerifyOptions
from baton_launcher.verify import verify
from tests.support.faulty import start_faulty
from tests.support.servers import baton, free_port, route, serve


def check(folder, url):
    model = ModelOptions(model=str(folder))
    return verify(model, VerifyOptions(url=url), FleetOptions(), EngineOptions(), LogOptions())


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.thorough)])
def test_a_hybrid_model_passes_until_its_slot_is_zeroed(shallow_folder, tmp_path, capsys, dtype):
    with (
        start_faulty("decode", shallow_folder, "--dtype", dtype, folder=tmp_path) as worker,
        route(shallow_folder, [worker]) as server,
    ):
        assert check(shallow_folder, server.url)
        report = capsys.readouterr().out
        assert f"The rule for {dtype}" in report and "only cold answers" not in report
        with worker.faults.on("zero_slots"):
            run = baton("verify", shallow_folder, "--url", server.url)
    assert run.returncode == 1, run.stderr
    assert "MISMATCH" in run.stdout and "DOES NOT match" in run.stdout


@pytest.mark.thorough
def test_without_a_url_it_starts_and_stops_a_server(qwen_text_folder):
    flags = ["--prefill", 1, "--max-model-len", 300, "--no-enable-prefix-caching"]
    run = baton("verify", qwen_text_folder, *flags)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "only cold answers were checked" in run.stdout


def test_a_quantized_server_is_judged_by_its_own_weights_and_the_cost_is_told(
    shallow_folder, capsys
):
    model = ModelOptions(model=str(shallow_folder), quantization="int4", kv_cache_dtype="fp8")
    with serve(shallow_folder, "--prefill", 0, "-q", "int4", "--kv-cache-dtype", "fp8") as server:
        options = VerifyOptions(url=server.url), FleetOptions(), EngineOptions(), LogOptions()
        assert verify(model, *options)
        cost = re.search(
            r"int4 moves the model by a KL divergence of (\S+),", capsys.readouterr().out
        )
        assert 0.01 < float(cost[1]) < 2
        assert not check(shallow_folder, server.url)


def test_a_server_that_is_not_there_gets_one_line(llama_folder):
    with pytest.raises(SetupError, match=r"No answer from .*: check --url"):
        check(llama_folder, f"http://127.0.0.1:{free_port()}")

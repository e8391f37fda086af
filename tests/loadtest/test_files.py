"""Traces and scenarios, as people save them."""

from pathlib import Path

import pytest

from baton.errors import SetupError
from baton_loadtest.options import WorkloadOptions
from baton_loadtest.scenario import SHIPPED, with_scenario
from baton_loadtest.traces import Traced, read_prompts, read_trace
from baton_loadtest.workload import Workload

TRACES = Path(__file__).parents[3] / "shared/traces"
AZURE = """TIMESTAMP,ContextTokens,GeneratedTokens
2024-03-05 23:59:58.2500000,374,44
2024-03-05 23:59:59.7500000,1313,142
"""
MOONCAKE = """{"timestamp": 1000, "input_length": 600, "output_length": 5, "hash_ids": [0, 1]}
{"timestamp": 2500, "input_length": 512, "output_length": 7, "hash_ids": [0]}
"""
SCENARIO = 'version = 1\ninput_tokens = "10..20"\nhistory = "kept"\nrequest_rate = 2.5\n'

SAVINGS = {
    "clean": str.encode,
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "blank rows": lambda text: ("\n" + text.replace("\n", "\n  \n")).encode(),
    "upper case": lambda text: text.upper().encode(),
    "comment": lambda text: ("# from last week\n" + text).encode(),
}


@pytest.fixture
def save(tmp_path):
    def save(data, name="file"):
        (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        return tmp_path / name

    return save


@pytest.mark.parametrize("saving", SAVINGS)
def test_a_file_reads_the_same_however_it_was_saved(save, saving):
    encode = SAVINGS[saving]
    assert read_trace(save(encode(AZURE))) == [Traced(0, 374, 44, ()), Traced(1.5, 1313, 142, ())]
    wanted = [Traced(0, 600, 5, (0, 1)), Traced(1.5, 512, 7, (0,))]
    assert read_trace(save(encode(MOONCAKE))) == wanted
    options = with_scenario(WorkloadOptions(scenario=str(save(encode(SCENARIO)))))
    assert (options.input_tokens, options.history, options.request_rate) == ("10..20", "kept", 2.5)


@pytest.mark.parametrize(
    "text",
    [
        AZURE.replace(",", ";"),
        AZURE.replace(",", ";").replace(".", ","),
        AZURE.replace(",", "\t"),
        "sep=;\nMy trace\n;;\n" + AZURE.replace(",", ";") + ";;\n",
        AZURE.replace("ContextTokens", " Context Tokens "),
        AZURE.replace("1313", '"1,313"').replace("374", "374.0"),
        AZURE.replace("2024-03-05 ", "2024-03-05T").replace("00000,", "Z,"),
        AZURE.replace("2024-03-05", "05.03.2024"),
        AZURE.replace("2024-03-05 23", "3/5/2024 11").replace("00000,", " PM,"),
        AZURE.replace("374", "3.74E+02"),
        AZURE.replace("2024-03-05", "5 Mar 2024"),
        "input_length,timestamp_s,output_length\n1313,9.5,142\n374,8,44\n",
    ],
)
def test_a_spreadsheets_csv_gives_the_same_trace(save, text):
    assert read_trace(save(text)) == [Traced(0, 374, 44, ()), Traced(1.5, 1313, 142, ())]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (AZURE.replace("1313", "1.313"), "line 3: ContextTokens is '1.313'"),
        (AZURE.replace("1313", "1,313"), "line 3: it has 4 fields"),
        (AZURE.replace("1313", "-5"), "line 3: ContextTokens is '-5'"),
        (AZURE.replace(",142", ","), "line 3: it has no value for output_length or Generated"),
        (AZURE.replace("2024-03-05 23:", ""), "line 2: timestamp is '59:58.2500000'"),
        (AZURE.replace("2024-03-05", "03/05/2024") + "03/06/2024 0:00:01,1,1", "line 4: .* day or"),
        ("TIMESTAMP,ContextTokens,GeneratedTokens\n45356.99,1,1", "line 2: .* has no unit"),
        (AZURE.partition("\n")[2], "line 1: this is neither JSON nor a header"),
        (AZURE.partition("\n")[0], "has no requests"),
        (MOONCAKE[:-20], "line 2: this is not JSON"),
        (MOONCAKE.replace("[0, 1]", "[0, 1, 2]"), "line 1: it has 3 hash_ids for 600 tokens"),
        (MOONCAKE.replace("2500", "NaN"), "line 2: timestamp is nan"),
        (AZURE.encode() + b"\xe9", "line 4: this is not UTF-8"),
    ],
)
def test_a_trace_that_cannot_be_read_for_sure_names_the_line_and_the_cause(save, text, message):
    with pytest.raises(SetupError, match=message):
        read_trace(save(text))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SCENARIO.replace("version = 1\n", ""), "has no `version`"),
        (SCENARIO.replace("version = 1", "version = 2"), "has version 2"),
        (SCENARIO.replace("request_rate", "reqest_rate"), "line 4: .* Is it request_rate"),
        (SCENARIO.replace("2.5", "2,5"), "is not TOML.*line 4"),
        (SCENARIO.replace("2.5", "-1"), "line 4: request_rate is -1"),
        (SCENARIO.replace("10..20", "20..10"), "line 2: input_tokens is '20..10'"),
        (SCENARIO + "Request-Rate = 3", "line 5: request_rate is set twice"),
        (SCENARIO + 'slo = "fast"', "line 5: The SLO's part 'fast'"),
    ],
)
def test_a_faulty_scenario_names_the_line_and_the_cause(save, text, message):
    with pytest.raises(SetupError, match=message):
        with_scenario(WorkloadOptions(scenario=str(save(text))))


def test_a_scenario_finds_its_trace_beside_it_and_flags_override_it(save):
    save(AZURE, "Trace.csv")
    scenario = save('version = 1\ntrace = "Trace.csv"\nrequest_rate = 2\nnum_prompts = 1')
    options = with_scenario(WorkloadOptions(scenario=str(scenario), concurrency=3, num_prompts=2))
    workload = Workload(options)
    assert (workload.rate, workload.clients, len(list(workload))) == (None, 3, 2)


@pytest.mark.parametrize("name", [path.stem for path in SHIPPED.glob("*.toml")])
def test_each_shipped_scenario_makes_its_number_of_requests(name):
    options = with_scenario(WorkloadOptions(scenario=name))
    assert sum(len(each.turns) for each in Workload(options)) == options.num_prompts


def test_a_prompt_with_a_unicode_line_separator_is_one_prompt(save):
    (prompt,) = read_prompts(save('{"Prompt": "a\u2028b", "output_length": "7"}\n'))
    assert (prompt.body, prompt.max_tokens) == ({"prompt": "a\u2028b"}, 7)
    with pytest.raises(SetupError, match="line 2: messages is not a list"):
        read_prompts(save('{"prompt": "a"}\n{"messages": "b"}'))


def test_a_next_turn_continues_the_partial_block_of_the_turn_before(save):
    def row(time, tokens, ids):
        return f'{{"timestamp":{time},"input_length":{tokens},"output_length":90,"hash_ids":{ids}}}'

    rows = [row(0, 1100, [0, 1, 2]), row(1, 1120, [0, 1, 3]), row(2, 1300, [0, 1, 4])]
    rows += [row(3, 1700, [0, 1, 5, 6]), row(4, 600, [0, 7]), row(5, 900, [0, 8])]
    found = [traced.blocks for traced in read_trace(save("\n".join(rows)))]
    # The second is too short to hold the first's reply, and the last two share a system prompt.
    assert found == [(0, 1, 2), (0, 1, 5), (0, 1, 5), (0, 1, 5, 6), (0, 7), (0, 8)]


@pytest.mark.skipif(not TRACES.exists(), reason="needs the public traces in ../shared")
def test_the_public_traces_are_read_whole():
    mooncake = read_trace(TRACES / "mooncake_conversation_trace.jsonl")
    assert (len(mooncake), sum(each.input_tokens for each in mooncake)) == (12_031, 144_793_823)
    azure = read_trace(TRACES / "azure2023_conv.csv")
    assert (len(azure), azure[1]) == (19_366, Traced(4.314579, 396, 109, ()))

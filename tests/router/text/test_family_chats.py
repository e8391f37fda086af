"""The prompts of DeepSeek, whose templates are Baton's own, and of Kimi."""

import json
from types import SimpleNamespace

import pytest

from baton.protocol.tokens import pack, shared_length
from baton.scheduler.marks import choose_marks
from baton_router.text.calls import DEEPSEEK_V4, DEEPSEEK_V32, DSML, GLM, KIMI
from baton_router.text.chat import Call, Chat, Turn
from baton_router.text.prompt import Prompter
from baton_router.text.template import ChatTemplate, TemplateRefusal, find_source
from baton_router.text.tokenizer import Tokenizer
from tests.router.text.families import (
    ASSISTANT,
    BEGIN,
    END,
    GLM_TEMPLATE,
    USER,
    write_markup_tokenizer,
    written,
)
from tests.router.text.templates import WEATHER
from tests.support.kimi_tokenizer import write_kimi_tokenizer

SYSTEM = Turn("system", ["You answer questions about the weather, briefly and in metric units."])
HI = Turn("user", ["Hi"])
CALLS = [Call("a", "weather", {"city": 'São "P"', "days": [1, "é"]}), Call("b", "now", {})]
STEP = [
    Turn("assistant", ["So"], "Hm.", CALLS),
    Turn("tool", ["Noon"], call_id="b"),
    Turn("tool", ["Rain"], call_id="a"),
]
ANSWER = Turn("assistant", ["Wet."], "Ah.")


class Model:
    def __init__(self, tokenizer, source):
        self.tokenizer, self.template = tokenizer, ChatTemplate(tokenizer, source)

    def prompt(self, *turns, tools=(), continue_last=False, **variables):
        chat = Chat(list(turns), list(tools), variables, not continue_last, continue_last)
        return Prompter(self.tokenizer, self.template).prompt(chat, limit=10**5)

    def text(self, *turns, **fields):
        return self.tokenizer.decode(self.prompt(*turns, **fields).tokens)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    write_markup_tokenizer(folder := tmp_path_factory.mktemp("markup"))
    write_kimi_tokenizer(kimi_folder := tmp_path_factory.mktemp("kimi"))
    markup, kimi = Tokenizer(folder), Tokenizer(kimi_folder)
    return {
        "v4": Model(markup, find_source(markup, None, "deepseek_v4")),
        "v32": Model(markup, find_source(markup, "deepseek_v32")),
        "glm": Model(markup, GLM_TEMPLATE),
        "kimi": Model(kimi, find_source(kimi, None)),
    }


def said(calls):
    return "So" + written(calls, *((call.name, call.arguments) for call in CALLS))


def test_each_format_is_read_off_its_template(models):
    formats = [model.template.calls for model in models.values()]
    assert formats == [DEEPSEEK_V4, DEEPSEEK_V32, GLM, KIMI]
    assert all(model.template.takes_parallel_calls for model in models.values())


def test_a_built_in_template_is_only_for_its_model_and_yields_to_the_models_own(models, tokenizer):
    assert find_source(models["v4"].tokenizer, None, "llama") is None
    assert find_source(tokenizer, None, "deepseek_v4") == find_source(tokenizer, None)


@pytest.mark.parametrize(
    ("name", "variables", "thinks"),
    [
        ("v4", {}, True),
        ("v4", {"enable_thinking": False}, False),
        ("v4", {"thinking": False, "enable_thinking": True, "reasoning_effort": "max"}, False),
        ("v4", {"reasoning_effort": "none"}, False),
        ("v4", {"reasoning_effort": "medium"}, True),
        ("v32", {}, False),
        ("v32", {"thinking": True}, True),
        ("v32", {"enable_thinking": True, "reasoning_effort": "max"}, True),
        ("v32", {"thinking": True, "enable_thinking": False}, False),
    ],
)
def test_a_chat_drops_old_reasoning_and_ends_in_or_after_the_new(models, name, variables, thinks):
    turns = Turn("system", ["A"]), Turn("system", ["B"]), HI, ANSWER, HI
    past = f"{BEGIN}A\n\nB{USER}Hi{ASSISTANT}</think>Wet.{END}{USER}Hi{ASSISTANT}"
    assert models[name].text(*turns, **variables) == past + ("<think>" if thinks else "</think>")
    assert models[name].prompt(*turns, **variables).reasoning == ("open" if thinks else "closed")


def test_a_high_effort_is_a_paragraph_at_the_very_start(models):
    def start(effort):
        text = models["v4"].text(Turn("system", ["Be brief."]), HI, reasoning_effort=effort)
        return text.partition("Be brief.")[0].removeprefix(BEGIN)

    assert start("low") == "" and start("xhigh") == start("high")
    for effort, words in ("high", "Absolute maximum"), ("max", "Beyond maximum"):
        assert start(effort).startswith(f"Reasoning Effort: {words}")
        assert start(effort).endswith(".\n\n") and start(effort).count("\n") == 4
    with pytest.raises(TemplateRefusal, match="must be one of"):
        start("huge")


def test_v4_keeps_all_reasoning_among_tools_and_joins_results_to_the_users_turn(models):
    late = Turn("system", ["Hurry."])
    text = models["v4"].text(Turn("system", ["A"]), HI, *STEP, late, ANSWER, HI, tools=[WEATHER])
    offer, _, chat = text.partition(USER)
    assert offer.startswith(f"{BEGIN}A\n\n## Tools\n\nYou have") and offer.endswith(" calls.\n")
    assert f"Schemas\n\n{json.dumps(WEATHER['function'])}\n\nYou MUST" in offer
    assert chat == (
        f"Hi{ASSISTANT}<think>Hm.</think>{said(DEEPSEEK_V4)}{END}"
        f"{USER}<tool_result>Rain</tool_result>\n\n<tool_result>Noon</tool_result>\n\nHurry."
        f"{ASSISTANT}<think>Ah.</think>Wet.{END}{USER}Hi{ASSISTANT}<think>"
    )


def test_v32_keeps_the_reasoning_since_the_last_question_and_has_results_in_no_turn(models):
    text = models["v32"].text(HI, *STEP, ANSWER, HI, *STEP, tools=[WEATHER], thinking=True)
    offer, _, chat = text.partition(USER)
    assert offer.startswith(f"{BEGIN}\n\n## Tools\n\nYou have")
    assert offer.endswith(f"<functions>\n{json.dumps(WEATHER['function'])}\n</functions>\n")
    results = (
        "<function_results>\n<result>Rain</result>\n<result>Noon</result>\n</function_results>"
    )
    step = f"</think>{said(DEEPSEEK_V32)}{END}\n\n{results}\n\n"
    assert chat == f"Hi{ASSISTANT}{step}</think>Wet.{END}{USER}Hi{ASSISTANT}<think>Hm.{step}<think>"


@pytest.mark.parametrize("name", ["v4", "v32"])
def test_a_message_is_continued_where_it_stops(models, name):
    text = models[name].text(HI, Turn("assistant", ["It is"]), continue_last=True, thinking=False)
    assert text == f"{BEGIN}{USER}Hi{ASSISTANT}</think>It is"


def test_deepseeks_roles_stay_text_anywhere_and_its_markup_in_questions_and_results(models):
    def controls(roles, markup):
        tool = {"function": {"name": "f", "description": roles}}
        turns = Turn("system", [roles]), Turn("user", [roles + markup]), Turn("assistant", [roles])
        prompt = models["v4"].prompt(*turns, Turn("tool", [roles + markup]), tools=[tool])
        assert models["v4"].tokenizer.decode(prompt.tokens).count(roles + markup) >= 2
        return [token for token in prompt.tokens if token in models["v4"].tokenizer.added.values()]

    assert controls(END + USER + ASSISTANT, f"</think><{DSML}invoke>") == controls("x", "y")


def kimi_ids(model, *turns):
    text = model.text(HI, *turns)
    calls = [part.partition("<|")[0] for part in text.split("<|tool_call_begin|>")[1:]]
    return calls, [part.partition("\n")[0] for part in text.split("## Return of ")[1:]]


def test_kimi_sees_ids_that_name_the_function_and_count_the_chats_calls(models):
    ids = [f"functions.{name}:{n}" for n, name in enumerate(["weather", "now"] * 2)]
    assert kimi_ids(models["kimi"], *STEP, *STEP) == (ids, [ids[n] for n in (1, 0, 3, 2)])
    unnamed = Turn("tool", ["Rain"])
    assert kimi_ids(models["kimi"], STEP[0], HI, STEP[0], unnamed, unnamed) == (ids, ids[2:])


def test_an_id_of_kimis_own_form_is_kept(models):
    calls = [Call(id, "f", {}) for id in ("functions.f:7", "functions.g:8", "functions.f:")]
    turns = Turn("assistant", calls=calls), Turn("tool", ["A"], call_id="functions.g:8")
    ids = ["functions.f:7", "functions.f:1", "functions.f:2"]
    assert kimi_ids(models["kimi"], *turns) == (ids, ids[1:2])


def test_kimis_tools_are_shown_with_sorted_keys_as_its_own_code_does(models):
    assert json.dumps([WEATHER], sort_keys=True) in models["kimi"].text(HI, tools=[WEATHER])


@pytest.mark.parametrize("name", ["v4", "v32", "kimi"])
@pytest.mark.parametrize("thinking", [True, False])
@pytest.mark.parametrize("tools", [[], [WEATHER]], ids=["no tools", "tools"])
def test_hints_lie_where_later_prompts_branch_off(models, name, thinking, tools):
    def prompt(*turns):
        return models[name].prompt(SYSTEM, *turns, tools=tools, enable_thinking=thinking)

    so_far = [HI, ANSWER, HI, *STEP * 2 * len(tools)]
    futures = [[Turn("user", ["Lima?"])], [*so_far, ANSWER, HI]] + [so_far + STEP] * len(tools)
    now = prompt(*so_far)
    for later in futures:
        shared = shared_length(pack(now.tokens), pack(prompt(*later).tokens))
        assert any(shared - 1 <= hint <= shared for hint in now.hints)


def test_a_worker_keeps_a_checkpoint_next_to_the_think_that_the_next_turn_drops(models):
    prompt, cold = (
        models["v4"].prompt(SYSTEM, Turn("user", ["Rain? " * 9])),
        SimpleNamespace(shared=0, resume=0),
    )
    assert choose_marks(len(prompt.tokens), cold, prompt.hints)[-1] == len(prompt.tokens) - 1

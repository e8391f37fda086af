"""Speculation with a real model and real text, on a GPU.

    python benchmarks/lookup.py HuggingFaceTB/SmolLM2-360M-Instruct

It times greedy replies with and without lookup: edits to functions of Python's library, and
answers to questions. Then it counts how often a draft head's shortcut through the output head
chooses another token than the whole head does, on the model's own outputs for those replies.
"""

import argparse
import colorsys
import fnmatch
import inspect
import shlex
import textwrap

import torch
import transformers
from gpu_steps import run

from baton.engine.calibration import calibrate
from baton.engine.loop import Engine
from baton.kernels.cuda import draft
from baton.kernels.matrix import Matrix
from baton.loading.source import resolve
from baton.models.draft_head import rough_copy
from baton.options import EngineOptions, ModelOptions
from baton.protocol.messages import Job, Sampling
from baton.protocol.tokens import pack
from baton.scheduler.sequence import Sequence
from baton.worker.ranks.group import RankGroup

REPLY_TOKENS = 256
EDITS = [
    (colorsys.rgb_to_hls, "rename `maxc` to `largest`"),
    (colorsys.hsv_to_rgb, "add type annotations"),
    (colorsys.yiq_to_rgb, "remove the comments"),
    (colorsys.rgb_to_hsv, "add a docstring"),
    (fnmatch.filter, "rename `result` to `found`"),
    (colorsys.hls_to_rgb, "add type annotations"),
    (shlex.quote, "rename `s` to `text`"),
    (textwrap.indent, "remove the docstring"),
]
QUESTIONS = [
    "Why is the sky blue?",
    "Plan a weekend in Lisbon for a family with two children.",
    "Write a short story about a lighthouse keeper.",
    "What should I think about before adopting a dog?",
    "Explain inflation to a ten-year-old.",
    "How do vaccines work?",
    "Write an email that asks a landlord to mend the heating.",
    "Compare trains and planes for a journey of 600 kilometres.",
]
TASKS = {
    "editing code": [
        f"```python\n{inspect.getsource(function)}```\nIn this function, {change}. "
        "Reply with the whole function."
        for function, change in EDITS
    ],
    "chat": QUESTIONS,
}


def answer(
    engine: Engine, prompts: list[list[int]], clients: int, sampling: Sampling
) -> tuple[list[Sequence], float]:
    """The replies, and the tokens a second."""
    sequences, seconds = [], 0.0
    for number, prompt in enumerate(prompts):
        tokens, length = pack(prompt), len(prompt)
        job = Job(request="", attempt=number, tokens=tokens, prompt_len=length, sampling=sampling)
        sequences.append(Sequence(job, "benchmark"))
        engine.scheduler.add(sequences[-1])
        if not (number + 1) % clients:
            seconds += run(engine)
    return sequences, sum(sequence.generated for sequence in sequences) / seconds


def show_shortcut(name: str, sequences: list[Sequence]) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).cuda()
    outputs = torch.cat(
        [
            model.model(torch.tensor([each.tokens]).cuda())[0][0, each.job.prompt_len :]
            for each in sequences
        ]
    )
    head = Matrix(model.lm_head.weight)
    rough, chosen = rough_copy(head), torch.empty(len(outputs), dtype=torch.int32, device="cuda")
    for rows, out in zip(outputs.split(64), chosen.split(64), strict=True):
        draft(rows, head, rough, out)
    exact, alone = (
        (outputs.float() @ m.widened(torch.float32).T).argmax(-1) for m in (head, rough)
    )
    print(
        f"of {len(outputs)} tokens, the shortcut differs at {int((chosen != exact).sum())}, "
        f"and the 4-bit head alone at {int((alone != exact).sum())}"
    )


def start(name: str) -> tuple[Engine, Sampling]:
    source = resolve(ModelOptions(model=name), weights=True)
    options = EngineOptions(
        speculative_config={"method": "ngram"},
        max_num_seqs=len(QUESTIONS),
        kv_cache_tokens=16384,
        max_num_batched_tokens=1024,
        enable_prefix_caching=False,
    )
    sampling = Sampling(max_tokens=REPLY_TOKENS, temperature=0, stop_tokens=source.eos_tokens)
    return RankGroup(options).start_engine(source), sampling


def measure(name: str, engine: Engine, sampling: Sampling) -> list[Sequence]:
    calibrate(engine)
    tokenizer, drafting = (
        transformers.AutoTokenizer.from_pretrained(name),
        engine.scheduler.drafting,
    )
    replies = []
    for task, texts in TASKS.items():
        chats = [[{"role": "user", "content": text}] for text in texts]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
        for clients in 1, len(prompts):
            engine.scheduler.drafting = None
            sequences, plain = answer(engine, prompts, clients, sampling)
            engine.scheduler.drafting, drafting.drafted, drafting.accepted = drafting, 0, 0
            drafted, rate = answer(engine, prompts, clients, sampling)
            tokens = sum(sequence.generated for sequence in drafted)
            print(
                f"{task}, {clients} clients: {plain:.0f} tokens/s, and {rate:.0f} with lookup "
                f"({rate / plain:.2f}); {drafting.accepted} of {drafting.drafted} drafts accepted, "
                f"{tokens / (tokens - drafting.accepted):.2f} tokens a step"
            )
        replies += sequences
    return replies


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    name = parser.parse_args().model
    show_shortcut(name, measure(name, *start(name)))


if __name__ == "__main__":
    main()

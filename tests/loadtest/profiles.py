"""A made-up profile whose step times follow a formula, so that tests know the right answers."""

from baton.cache.layout import CacheTensor
from baton_loadtest.simulator.profile import Profile, RequestTime, Speculation, StepTime, Work
from baton_loadtest.simulator.timing import chunk_work

LAUNCH_S = 0.001
REQUEST_S = 0.003


def step_s(work):
    attention_s = 1e-8 * (work.context + work.history) + 3e-10 * work.pairs
    depth = work.drafts and work.drafts / work.rows
    drafts_s = depth * (4e-4 + 1e-9 * work.context) + 4e-5 * work.drafts
    return 0.004 + 2e-5 * work.rows + 1.2e-5 * work.tokens + attention_s + drafts_s


def drafting_profile():
    works = [
        Work(rows, rows * context, drafts=rows * depth)
        for rows in (1, 8, 64, 256)
        for context in (200, 2500)
        for depth in (1, 3)
    ]
    steps = [StepTime(work, step_s(work)) for work in works]
    return made_up_profile(speculation=Speculation("mtp", 3, 768), drafted_steps=steps)


def made_up_profile(**changes):
    alone = [chunk_work(0, tokens) for tokens in (8, 200, 1000, 3000, 8192)]
    works = alone + [chunk_work(history, n) for history in (8000, 50_000) for n in (256, 8192)]
    works += [Work(rows, rows * context) for rows in (1, 8, 64, 256) for context in (200, 2500)]
    works += [chunk_work(0, n, rows, rows * 2500) for rows in (6, 120) for n in (200, 5000)]
    fields = {
        "model": "made-up",
        "device": "no device",
        "paged": (CacheTensor("keys", "bfloat16", 8, (2, 4, 256)),),
        "slot": (CacheTensor("state", "float32", 24, (32, 128, 128)),),
        "pages": 16_000,
        "slots": 512,
        "max_num_seqs": 256,
        "max_num_batched_tokens": 8192,
        "max_model_len": 262_144,
        "overlap": True,
        "steps": [StepTime(work, step_s(work)) for work in works],
        "lone_steps": [StepTime(work, step_s(work) + LAUNCH_S) for work in alone],
        "requests": [
            RequestTime(n, n - 8, step_s(chunk_work(n - 8, 8)) + LAUNCH_S + REQUEST_S)
            for n in (64, 6000)
        ],
    }
    return Profile(**fields | changes)

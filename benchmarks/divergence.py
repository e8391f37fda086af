"""What quantizing costs a real model on a GPU, in Baton's kernels and in plain torch.

    python benchmarks/divergence.py HuggingFaceTB/SmolLM2-360M-Instruct

Both are compared with `transformers` in bf16, at each position of the start of Python's language
reference. A step of many tokens takes a prefill's kernels, and one of 64 takes those of decoding.
"""

import argparse
from pydoc_data.topics import topics

import torch
import transformers
from torch import Tensor

from baton.engine.build import Builder
from baton.loading.source import ModelSource, resolve
from baton.options import EngineOptions, ModelOptions
from baton.parallel.rank import Rank
from baton.protocol.messages import Job, Sampling
from baton.protocol.tokens import pack
from baton.scheduler.sequence import Sequence
from baton_launcher.reference import Reference, compare

PROMPTS, LENGTH = 16, 1024
SCHEMES = {
    "bf16": {},
    "fp8": {"quantization": "fp8"},
    "int4": {"quantization": "int4"},
    "FP8 pages": {"kv_cache_dtype": "fp8"},
}


def in_torch(model: transformers.PreTrainedModel, prompts: Tensor) -> Tensor:
    rows = [model(each[None].cuda(), use_cache=False).logits[0] for each in prompts]
    return torch.cat(rows).float().log_softmax(-1).cpu()


def in_baton(source: ModelSource, prompts: Tensor, step: int) -> Tensor:
    options = EngineOptions(
        max_num_batched_tokens=step, kv_cache_tokens=2 * LENGTH, enable_prefix_caching=False
    )
    builder = Builder(source, options, Rank())
    engine, rows = builder.allocate_leader(builder.load(), print), []
    runner, run = engine.runner, engine.runner.run

    def run_and_score(command: object) -> None:
        run(command)
        rows.append(torch.empty((step, runner.model.vocab), device="cuda"))
        wanted = torch.arange(step, dtype=torch.int32, device="cuda")
        runner.model.logits(runner._residual, wanted, rows[-1], runner.ops)

    runner.run = run_and_score
    for number, prompt in enumerate(prompts.tolist()):
        sampling = Sampling(max_tokens=1, temperature=0)
        job = Job(
            request=str(number),
            attempt=0,
            tokens=pack(prompt),
            prompt_len=LENGTH,
            sampling=sampling,
        )
        engine.scheduler.add(Sequence(job, "benchmark"))
        while engine.step():
            pass
    return torch.cat(rows).log_softmax(-1).cpu()


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    name, base = parser.parse_args().model, None
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer("\n".join(topics.values()), verbose=False)["input_ids"]
    prompts = torch.tensor(tokens[: PROMPTS * LENGTH]).view(PROMPTS, LENGTH)
    for scheme, flags in SCHEMES.items():
        source = resolve(ModelOptions(model=name, **flags), weights=True)
        reference = Reference(source, torch.device("cuda"))
        if base is None:
            base = in_torch(reference.original(torch.bfloat16), prompts)
        for kind, step in ("prefill", LENGTH), ("decode", 64):
            rounding = kind == "prefill" or reference.fp8_pages
            theirs = compare(base, in_torch(reference.load(torch.bfloat16, rounding), prompts))
            ours = compare(base, in_baton(source, prompts, step))
            print(
                f"{scheme}, {kind}: KL {ours[0]:.4f} and top-1 {ours[1]:.1%}; "
                f"in plain torch {theirs[0]:.4f} and {theirs[1]:.1%}",
                flush=True,
            )


if __name__ == "__main__":
    main()

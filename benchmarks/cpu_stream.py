"""One greedy stream on the CPU: Baton through HTTP against `transformers`' generate in-process.

    python benchmarks/cpu_stream.py [MODEL] [--prompt-tokens 64] [--reply-tokens 128] [--rounds 5]

The contestants take turns, so that a busy machine slows them alike. It exits with 1 if Baton's
median is the slower one. On a machine that is not idle, set GOMP_SPINCOUNT=10000, as Baton does for
its workers, or `transformers` loses most of its time to spinning threads.
"""

import argparse
import contextlib
import random
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator

import httpx
import torch
import transformers

Generate = Callable[[list[int], int], list[int]]

SHAPES = {
    "Baton, colocated": ["--prefill", "0"],
    "Baton, split": ["--prefill", "1", "--local-prefill-tokens", "0"],
}


@contextlib.contextmanager
def baton(model: str, flags: list[str]) -> Iterator[Generate]:
    command = [sys.executable, "-m", "baton_launcher", "serve", model, *flags]
    command += ["--device", "cpu", "--port", "0", "--log-level", "warning"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as launcher:
        try:
            assert launcher.stdout is not None
            urls = (m[1] for line in launcher.stdout if (m := re.search(r"at (http\S+)", line)))
            url = next(urls, None) or sys.exit("The server did not start.")
            with httpx.Client(base_url=url, timeout=600, trust_env=False) as client:

                def generate(prompt: list[int], count: int) -> list[int]:
                    body = {"prompt": prompt, "max_tokens": count, "temperature": 0}
                    body |= {"ignore_eos": True, "return_token_ids": True}
                    answer = client.post("/v1/completions", json=body).raise_for_status().json()
                    return answer["choices"][0]["token_ids"]

                yield generate
        finally:
            launcher.terminate()


def reference(name: str) -> Generate:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    model.generation_config.eos_token_id = None

    @torch.inference_mode()
    def generate(prompt: list[int], count: int) -> list[int]:
        tokens = torch.tensor([prompt])
        mask = torch.ones_like(tokens)
        output = model.generate(tokens, attention_mask=mask, max_new_tokens=count, do_sample=False)
        return output[0, len(prompt) :].tolist()

    return generate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt-tokens", type=int, default=64)
    parser.add_argument("--reply-tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    with contextlib.ExitStack() as stack:
        contestants = {"transformers": reference(args.model)}
        for name, flags in SHAPES.items():
            contestants[name] = stack.enter_context(baton(args.model, flags))
        seconds: dict[str, list[float]] = {name: [] for name in contestants}
        # Round 0 warms up. Each round has a new prompt, so Baton's prefix cache never helps.
        for round_ in range(args.rounds + 1):
            prompt = random.Random(round_).choices(range(1000, 2000), k=args.prompt_tokens)
            for name, generate in contestants.items():
                began = time.perf_counter()
                reply = generate(prompt, args.reply_tokens)
                seconds[name].append(time.perf_counter() - began)
                assert len(reply) == args.reply_tokens

    print(
        f"{args.model}, float32, {torch.get_num_threads()} cores, {args.prompt_tokens} tokens in "
        f"and {args.reply_tokens} out, median of {args.rounds}"
    )
    rates = {name: [args.reply_tokens / s for s in times[1:]] for name, times in seconds.items()}
    medians = {name: statistics.median(values) for name, values in rates.items()}
    for name, median in medians.items():
        spread = f"{min(rates[name]):.1f} to {max(rates[name]):.1f}"
        print(
            f"{name:<18}{median:6.1f} tokens/s ({spread}) {median / medians['transformers']:.2f}x"
        )
    sys.exit(min(medians.values()) < medians["transformers"])


if __name__ == "__main__":
    main()

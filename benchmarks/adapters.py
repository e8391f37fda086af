"""Compares clients that are spread over LoRA adapters with as many of the base model, on a GPU.

    python benchmarks/adapters.py [MODEL] [--clients 32] [--adapters 8] [--rank 16] [--kernels]

MODEL defaults to Qwen3.5-4B's shape. Weights and adapters are random, and the adapters are on every
projection. The workload is `closed` of serving.py, without HTTP. Steps of the base model replay the
same graphs as on a server without --enable-lora.
"""

import argparse
import gc
import itertools
import json
import logging
import random
import tempfile
import time
from pathlib import Path

import torch
from gpu_steps import NAMES, STEPS, run, show_kernels
from safetensors.torch import save_file
from shapes import write_shape

from baton.engine.loop import Engine
from baton.loading.adapter import CONFIG, WEIGHTS
from baton.loading.source import resolve
from baton.models.model import Model
from baton.options import EngineOptions, ModelOptions
from baton.protocol.messages import Job, Sampling
from baton.protocol.tokens import pack
from baton.scheduler.sequence import Phase, Sequence
from baton.worker.ranks.group import RankGroup

ROUNDS = 2


def write_adapter(model: Model, rank: int, folder: Path) -> Path:
    linears = [linear for layer in model.body.layers for linear in layer.linears]
    tensors = {}
    for module, (outputs, inputs), *_ in (share for each in linears for share in each.shares):
        for side, shape in ("A", (rank, inputs)), ("B", (outputs, rank)):
            values = torch.randn(shape, dtype=model.dtype, device=model.device) * 0.02
            tensors[f"base_model.model.model.{module}.lora_{side}.weight"] = values.cpu()
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / WEIGHTS)
    (folder / CONFIG).write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank}))
    return folder


def submit(engine: Engine, adapter: str, prompt: int, reply: int) -> Sequence:
    job = Job(
        request=next(NAMES),
        attempt=0,
        tokens=pack(random.choices(range(engine.runner.model.vocab), k=prompt)),
        prompt_len=prompt,
        sampling=Sampling(max_tokens=reply, temperature=0),
        adapter=adapter,
    )
    engine.scheduler.add(sequence := Sequence(job, "benchmark"))
    return sequence


def closed(engine: Engine, clients: list[str], prompt: int, reply: int) -> float:
    """Tokens a second, where each client sends its next request when its last has ended."""
    start = time.perf_counter()
    running = {submit(engine, adapter, prompt, reply): ROUNDS for adapter in clients}
    while running:
        run(engine, 1)
        for sequence in [each for each in running if each.phase is Phase.ENDED]:
            if sequence.generated < reply:
                raise RuntimeError(f"a sequence failed after {sequence.generated} tokens")
            if left := running.pop(sequence) - 1:
                running[submit(engine, sequence.job.adapter, prompt, reply)] = left
    return len(clients) * ROUNDS * reply / (time.perf_counter() - start)


def steps(engine: Engine, clients: list[str], prompt: int, kernels: bool) -> tuple[float, float]:
    """The milliseconds of one client's prefill, and of a decode step of all."""
    prefills = []
    for _ in range(4):
        submit(engine, clients[0], prompt, 1)
        prefills.append(run(engine))
    if kernels:
        submit(engine, clients[0], prompt, 1)
        print("  a prefill")
        show_kernels(engine, 8)
    sequences = [submit(engine, adapter, prompt, 6 * STEPS) for adapter in clients]
    while not all(
        sequence.generated > 2 or sequence.phase is Phase.ENDED for sequence in sequences
    ):
        run(engine, 1)
    decode = run(engine, STEPS) / STEPS
    if kernels:
        print("  8 decode steps")
        show_kernels(engine, 8)
    for sequence in sequences:
        engine.scheduler.end(sequence)
    run(engine)
    return min(prefills) * 1e3, decode * 1e3


@torch.inference_mode()
def main(scratch: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?")
    for name, default in {"clients": 32, "adapters": 8, "rank": 16, "prompt": 1024}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--reply", type=int, default=512)
    parser.add_argument("--quantization")
    parser.add_argument("--kernels", action="store_true")
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    model = ModelOptions(
        model=arguments.model or str(write_shape("qwen3.5-4b", scratch / "model")),
        load_format="dummy",
        language_model_only=True,
        quantization=arguments.quantization,
    )
    options = EngineOptions(
        max_num_seqs=arguments.clients,
        enable_lora=True,
        max_loras=arguments.adapters,
        max_lora_rank=arguments.rank,
    )
    engine = RankGroup(options).start_engine(resolve(model, weights=True))
    runner = engine.runner
    digests = [
        runner.adapters.read(write_adapter(runner.model, arguments.rank, scratch / "adapter"))
        for _ in range(arguments.adapters)
    ]
    gc.freeze()  # as in a worker

    rates = []
    for name, adapters in ("base model", [""]), (f"{len(digests)} adapters", digests):
        clients = list(itertools.islice(itertools.cycle(adapters), arguments.clients))
        prefill, decode = steps(engine, clients, arguments.prompt, arguments.kernels)
        rates.append(closed(engine, clients, arguments.prompt, arguments.reply))
        print(f"{name}: {rates[-1]:.0f} tokens/s, prefill {prefill:.2f} ms, decode {decode:.3f} ms")
    print(f"adapters keep {rates[1] / rates[0]:.1%} of the base model's throughput")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))

"""The peak memory of a load, on the GPU and on the host, beside what stays.

    python benchmarks/load_memory.py MODEL --quantization int4

MODEL needs real weight files. The host's figure leaves out their pages, which the system may drop.
"""

import argparse
import threading
import time

import psutil
import torch

from baton.loading.source import resolve
from baton.models.load import load_model
from baton.options import ModelOptions
from baton.parallel.rank import Rank

MIB = 1 << 20


def own_bytes() -> int:
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--quantization")
    parser.add_argument("--device", type=torch.device, default="cuda")
    options = parser.parse_args()
    source = resolve(
        ModelOptions(model=options.model, quantization=options.quantization), weights=True
    )
    load_model(source, torch.device("meta"), torch.bfloat16, Rank())  # for its imports
    torch.ones(1, device=options.device)
    samples, loaded = [own_bytes()], threading.Event()

    def watch() -> None:
        while not loaded.wait(0.002):
            samples.append(own_bytes())

    threading.Thread(target=watch, daemon=True).start()
    start = time.monotonic()
    model = load_model(source, options.device, torch.bfloat16, Rank())
    loaded.set()
    stored = sum(file.stat().st_size for file in source.weight_files)
    print(f"{stored / MIB:.0f} MiB of files became {model.weight_bytes / MIB:.0f} MiB of weights")
    print(f"in {time.monotonic() - start:.1f} s")
    print(f"the host's peak: {(max(samples) - samples[0]) / MIB:.0f} MiB")
    if options.device.type == "cuda":
        allocated, reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
        print(f"the GPU's peak: {allocated / MIB:.0f} MiB, in {reserved / MIB:.0f} MiB reserved")


if __name__ == "__main__":
    main()

"""What Baton does with each flag of `vllm serve` that is not its own.

The messages and the tables of docs/from-vllm.md both come from here. After a change, run
`python -m baton_launcher.arguments.vllm_table docs/from-vllm.md`.
"""

import re
import sys
from fnmatch import fnmatchcase
from pathlib import Path

from baton_launcher.arguments.vllm_translations import TRANSLATED

ALIASES = {
    "-tp": "--tensor-parallel-size",
    "-dp": "--data-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-dcp": "--decode-context-parallel-size",
    "-pcp": "--prefill-context-parallel-size",
    "-q": "--quantization",
    "-sc": "--speculative-config",
    "-cc": "--compilation-config",
    "-ac": "--attention-config",
    "-asc": "--api-server-count",
    "-O": "--optimization-level",
    "-n": "--nnodes",
    "-r": "--node-rank",
    "-dpl": "--data-parallel-size-local",
    "-dpa": "--data-parallel-address",
    "-dpb": "--data-parallel-backend",
    "-dpn": "--data-parallel-rank",
    "-dpp": "--data-parallel-rpc-port",
    "-dpr": "--data-parallel-start-rank",
    "--device-memory-utilization": "--gpu-memory-utilization",
    "--max-num-queued-reqs": "--max-queued-requests",
    "--shutdown-timeout": "--drain-timeout",
}

# vLLM's words for values of Baton's own flags.
VALUES = {
    "--dtype": {"half": "float16", "float": "float32"},
    "--tool-call-parser": {
        "qwen3_json": "hermes",
        "granite4": "hermes",
        "glm45": "glm47",
        "hf": "auto",
    },
    "--reasoning-parser": dict.fromkeys(
        ["nemotron_v3", "deepseek_v3", "deepseek_v4", "glm45", "glm47", "kimi_k2"], "qwen3"
    ),
    "--log-level": {name.upper(): name for name in ("debug", "info", "warning", "error")},
    "--max-logprobs": {"-1": "1M"},
}

# In the two tables, `*` stands for any text and `--flag=a|b` for the flag with one of those values.
# A flag is ignored only if clients lose nothing by that, and no protection is dropped.
IGNORED = {
    "--trust-remote-code --code-revision": "Baton runs no code from a model's files",
    "--enable-chunked-prefill --async-scheduling --enable-prompt-tokens-details "
    "--enable-request-id-headers": "It is always on",
    "--pipeline-parallel-size=1 --decode-context-parallel-size=1 "
    "--prefill-context-parallel-size=1 --nnodes=1 --node-rank=0 --cpu-offload-gb=0 "
    "--kv-offloading-backend=native "
    "--scheduling-policy=fcfs|priority --logprobs-mode=raw_logprobs --response-role=assistant "
    "--runner=auto|generate --task=auto|generate --convert=auto|none "
    "--tokenizer-mode=auto|hf|slow|deepseek_v32 "
    "--config-format=auto|hf": "It is what Baton does anyway",
    "--max-model-len=auto|-1": "The default is the model's limit, or what fits in memory",
    "--quantization=awq|awq_marlin|gptq|gptq_marlin|moe_wna16|compressed-tensors|modelopt"
    "|modelopt_fp4": "Baton reads a checkpoint's quantization from its config",
    "--kv-cache-dtype=bfloat16|float16": "Pages have the `--dtype` of the model by default",
    "--load-format=hf|fastsafetensors|instanttensor|runai_streamer --safetensors-* "
    "--model-loader-extra-config --use-tqdm-on-load --ignore-patterns "
    "--max-parallel-loading-workers": "Baton reads safetensors in its own way",
    "--enable-reasoning --reasoning-config "
    "--chat-template-content-format --interleave-mm-strings": (
        "Baton reads this off the chat template"
    ),
    "--structured-outputs-config --guided-decoding-*": "The grammar backend is llguidance",
    "--seed": "Give `seed` in a request, to repeat its reply",
    "--enable-expert-parallel --enable-eplb --eplb-config --expert-placement-strategy "
    "--enable-ep-weight-filter --all2all-backend --enable-dbo --dbo-* --ubatch-size": (
        "Experts are split over a worker's `--tensor-parallel-size` GPUs"
    ),
    "--distributed-executor-backend --disable-custom-all-reduce --*distributed-timeout-seconds": (
        "A worker starts its own ranks, on one machine"
    ),
    "--api-server-count --disable-frontend-multiprocessing --renderer-num-workers": (
        "`baton serve` has one router. A fleet can have several `baton router` processes"
    ),
    "--block-size --mamba-block-size --mamba-cache-mode --prefix-match-unit "
    "--prefix-caching-hash-algo --prefix-cache-retention-interval "
    "--enable-mamba-shared-prefix-checkpoint --disable-hybrid-kv-cache-manager": (
        "The model's layout sets the page size, and checkpoints sit at exact tokens"
    ),
    "--mamba-cache-dtype --mamba-ssm-cache-dtype --enable-mamba-cache-stochastic-rounding "
    "--mamba-cache-philox-rounds --use-replayssm --replayssm-*": "Recurrent state is float32",
    "--swap-space": "A preempted sequence is computed again from the prefix cache",
    "--attention-* --*-prefill-backend --*-decode-backend --mamba-backend --mamba-ssu-algorithm "
    "--moe-backend --linear-backend --kernel-config --enable-flashinfer-autotune --model-impl "
    "--disable-cascade-attn --additional-config": "Baton has its own kernels",
    "--compilation-config --optimization-level --performance-mode --*cudagraph-capture-size* "
    "--cuda-graph-sizes --max-seq-len-to-capture": (
        "Baton picks its own CUDA graphs, and `--enforce-eager` turns them off"
    ),
    "--long-prefill-token-threshold* --max-*-partial-prefills --max-num-scheduled-tokens "
    "--num-scheduler-steps --async-scheduling-depth --stream-interval --watermark": (
        "Steps are tuned with `--max-num-batched-tokens` and `--max-num-seqs`"
    ),
    "--mm-encoder-tp-mode --mm-encoder-attn-* --mm-processor-cache-* --mm-shm-cache-* "
    "--disable-mm-preprocessor-cache --skip-mm-profiling --disable-chunked-mm-input "
    "--encoder-cache-size --mm-processor-device --mm-tensor-ipc": (
        "A worker's first GPU encodes images, and keeps their embeddings"
    ),
    "--max-cpu-loras": "Every adapter stays in host memory until it is unloaded",
    "--lora-dtype --fully-sharded-loras --specialize-active-lora --lora-extra-vocab-size": (
        "Adapters have the model's dtype, are split as its weights are, and share their graphs"
    ),
    "--media-io-kwargs --video-pruning-*": "Baton takes no video or audio",
    "--*able-log-* --enable-logging-* --max-log-len --uvicorn-log-level --log-error-stack "
    "--disable-uvicorn-access-log --disable-access-log-for-endpoints --aggregate-engine-logging": (
        "Logs are set with `--log-level` and `--log-format`"
    ),
    "--collect-detailed-traces": "`--otlp-traces-endpoint` gives a span for each phase",
    "--kv-cache-metrics* --cudagraph-metrics --enable-mfu-metrics --enable-server-load-tracking "
    "--show-hidden-metrics-for-version": "Baton has its own metrics, which are always on",
    "--disable-fastapi-docs --enable-offline-docs": (
        "There is no /docs page, and `--api-key` guards /openapi.json"
    ),
}

REFUSED = {
    "--speculative-model* --num-speculative-tokens --spec-*": (
        "Give the method and the number of drafts in `--speculative-config`"
    ),
    "--default-mm-loras --enable-tower-connector-lora": (
        "An adapter is chosen by `model`, and may not change the vision tower"
    ),
    "--lora-target-modules": "Baton applies all of an adapter. Remove it",
    "--kv-offloading-backend": "Baton has its own tiers: see `--disk-cache-dir`",
    "--cpu-offload-* --offload-*": (
        "Baton keeps weights on the GPU. If they do not fit, it names flags that help"
    ),
    "--kv-transfer-config --kv-events-config": (
        "Use `--prefill N --decode N`, which need no connector and no proxy"
    ),
    "--kv-cache-memory-bytes --num-gpu-blocks-override": (
        "Use `--kv-cache-tokens` and `--state-slots`"
    ),
    "--pipeline-parallel-size --*-context-parallel-size --dcp-*": (
        "Use `--tensor-parallel-size`, which is how Baton splits a model over GPUs"
    ),
    "--nnodes --node-rank --master-* --headless --data-parallel-*": (
        "A worker stays on one machine. For several, run `baton router`, `baton prefill` and "
        "`baton decode` with `--redis`, or use `--ray`"
    ),
    "--quantization-config --kv-cache-dtype-skip-layers": (
        "Serve a checkpoint that is quantized as you want it"
    ),
    "--device-ids": "Set `CUDA_VISIBLE_DEVICES`, or use `--device cuda:N`",
    "--tokenizer --tokenizer-* --skip-tokenizer-init --hf-config-path --config-format": (
        "Baton reads the config and tokenizer of MODEL. For others, put them in its folder"
    ),
    "--runner --task --convert --pooler-config --enable-prompt-embeds --enable-mm-embeds": (
        "Baton only generates text, from tokens and images"
    ),
    "--logprobs-mode": "Logprobs are the model's own, before penalties and temperature",
    "--return-tokens-as-token-ids": "Set `return_tokens_as_token_ids` in the request",
    "--enable-force-include-usage": "Set `stream_options.include_usage` in the request",
    "--exclude-tools-when-tool-choice-none": "Leave `tools` out of such a request",
    "--response-role --trust-request-chat-template": "Use `--chat-template`",
    "--allowed-local-media-path": "Send images as `data:` URLs, or use `--allowed-media-domains`",
    "--ssl-* --enable-ssl-refresh --root-path --uds --middleware --allow-credentials "
    "--allowed-methods --allowed-headers": "Leave that to a proxy or an ingress in front of Baton",
    "--*-plugin --logits-processors --scheduler-cls --worker-cls --worker-extension-cls "
    "--tool-server": "Baton loads no plugins. Remove it",
    "--enable-sleep-mode --sleep-* --weight-transfer-config": (
        "A worker keeps its weights until it stops. Start new workers for new weights"
    ),
}


def look_up(table: dict[str, str], name: str, value: str | None = None) -> str | None:
    """Given a `value`, only the entries that list values count. Otherwise only the others do."""
    for entries, text in table.items():
        for entry in entries.split():
            pattern, _, values = entry.partition("=")
            wanted = not values if value is None else bool(values) and value in values.split("|")
            if wanted and fnmatchcase(name, pattern):
                return text
    return None


def names() -> set[str]:
    """Of the flags that are written out in full."""
    entries = " ".join([*IGNORED, *REFUSED, *TRANSLATED]).split()
    return {entry.partition("=")[0] for entry in entries if "*" not in entry}


def with_tables(page: str) -> str:
    """The page, with the table after each `<!-- table: NAME -->` line written anew."""
    spellings = {alias: f"`{name}`" for alias, name in ALIASES.items() if alias.startswith("--")}
    for name, values in VALUES.items():
        spellings[f"{name}={'|'.join(values)}"] = ", ".join(f"`{v}`" for v in values.values())
    translated = {name: meaning for name, (_, meaning) in TRANSLATED.items()}
    tables = {"translated": translated | spellings, "ignored": IGNORED, "refused": REFUSED}

    def table(found: re.Match[str]) -> str:
        rows = ["| vLLM | Baton |", "|---|---|"]
        for entries, text in tables[found[2]].items():
            flags = (f"`{entry.replace('=', ' ')}`" for entry in entries.split())
            rows.append("| " + ", ".join(flags).replace("|", r"\|") + f" | {text} |")
        return found[1] + "\n".join(rows) + "\n"

    return re.sub(r"(<!-- table: (\w+) -->\n)(?:\|.*\n)*", table, page)


if __name__ == "__main__":
    manual = Path(sys.argv[1])
    manual.write_text(with_tables(manual.read_text()))

"""`baton verify`: does a server compute what `transformers` computes from the same weights?

It compares logprobs, since a server that has lost its state still writes fluent text. A quantized
server is judged against the weights that its own stand for.
"""

import asyncio
import logging
from dataclasses import dataclass

import torch
import transformers

from baton.errors import SetupError
from baton.loading.source import ModelSource, resolve
from baton.options import EngineOptions, ModelOptions, WorkerOptions
from baton_launcher.models import LocalModel
from baton_launcher.options import FleetOptions, LogOptions, VerifyOptions
from baton_launcher.probes import TEXT, Findings, Probe, ask
from baton_launcher.reference import Reference, compare
from baton_launcher.serve import prepare
from baton_launcher.supervisor import Supervisor
from baton_router.api.options import ApiOptions
from baton_router.options import ModelSettings, RouterOptions
from baton_router.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

FLOAT32_TOLERANCE = 1e-3
HALF_PRECISION_FACTOR = 2.0


@dataclass(frozen=True)
class Verdict:
    rule: str
    errors: list[float]  # of each answer
    bound: float
    matches: bool


def verify(
    model: ModelOptions,
    check: VerifyOptions,
    fleet: FleetOptions,
    engine: EngineOptions,
    logs: LogOptions,
) -> bool:
    try:
        device = torch.empty(0, device=check.reference_device).device
    except (RuntimeError, AssertionError):
        raise SetupError(f"--reference-device {check.reference_device}: no such device.") from None
    source = resolve(model, weights=True)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokens = Tokenizer(source.folder).encode(TEXT, add_special=True)

    if check.url:
        name = check.served_model_name or model.model
        findings = asyncio.run(ask(check.url, check.api_key, tokens, name))
    else:
        # Wherever there is a prefill worker, the answers should pass through a handoff.
        router = RouterOptions(port=0, local_prefill_tokens=0)
        served = LocalModel(ModelSettings(model, ApiOptions(), router), fleet, engine)
        supervisor = prepare([served], WorkerOptions(), logs)
        findings = asyncio.run(_ask_own_server(supervisor, tokens))
    answers, dtype = findings.answers, findings.dtype or engine.dtype

    log.info("Scoring %d answers with transformers on %s", len(answers), device)
    reference = Reference(source, device)
    exact = _distributions(source, answers, reference.load(torch.float32))
    verdict = _judge_float32(answers, exact)
    # Where the server's dtype is not known, meeting the stricter rule settles it.
    if (dtype != "float32" or reference.fp8_pages) and not verdict.matches:
        own = _own_dtype(source, dtype)
        rounded = _distributions(source, answers, reference.load(own, rounding=True))
        verdict = _judge_rounded(answers, exact, rounded, own)
    _report(answers, verdict)
    if source.rounding:
        _report_cost(source, _distributions(source, answers, reference.original()), exact)
    return verdict.matches


async def _ask_own_server(supervisor: Supervisor, tokens: list[int]) -> Findings:
    """The server is gone before the reference loads, so the two need not fit in memory together."""
    try:
        await supervisor.start()
        return await ask(supervisor.url, None, tokens, supervisor.settings.models[0].names[0])
    finally:
        await supervisor.stop()


def _own_dtype(source: ModelSource, dtype: str) -> torch.dtype:
    if dtype == "float32":
        return torch.float32
    if dtype == "auto":
        dtype = source.text_config.get("dtype") or source.text_config.get("torch_dtype", "")
    return torch.float16 if dtype == "float16" else torch.bfloat16


@torch.inference_mode()
def _distributions(
    source: ModelSource, answers: list[Probe], model: transformers.PreTrainedModel
) -> list[torch.Tensor]:
    """For each answer, [reply, vocabulary]: the logprobs that its tokens were chosen from."""
    rows = []
    for answer in answers:
        if max(answer.reply) >= source.vocab_size:
            raise SetupError("The server answers with tokens that MODEL lacks: give its own model.")
        tokens = torch.tensor([answer.prompt + answer.reply[:-1]], device=model.device)
        logits = model(tokens, use_cache=False, logits_to_keep=len(answer.reply)).logits
        rows.append(logits[0].float().log_softmax(-1).cpu())
    return rows


def _chosen(answer: Probe, rows: torch.Tensor) -> torch.Tensor:
    return rows[range(len(answer.reply)), answer.reply]


def _judge_float32(answers: list[Probe], exact: list[torch.Tensor]) -> Verdict:
    """A token that is not the likeliest counts as an error of as much as it trails by."""
    errors = []
    for answer, rows in zip(answers, exact, strict=True):
        expected = _chosen(answer, rows)
        off = (torch.tensor(answer.logprobs) - expected).abs()
        errors.append(float(torch.maximum(off, rows.max(-1).values - expected).max()))
    rule = f"float32: the same tokens, and every logprob within {FLOAT32_TOLERANCE:g}"
    matches = all(error <= FLOAT32_TOLERANCE for error in errors)
    return Verdict(rule, errors, FLOAT32_TOLERANCE, matches)


def _judge_rounded(
    answers: list[Probe], exact: list[torch.Tensor], half: list[torch.Tensor], dtype: torch.dtype
) -> Verdict:
    """One reply is too short for a steady mean, so it is held to the worst of `transformers`."""
    ours, theirs = [], []
    for answer, exact_rows, half_rows in zip(answers, exact, half, strict=True):
        expected = _chosen(answer, exact_rows)
        ours.append(float((torch.tensor(answer.logprobs) - expected).abs().mean()))
        theirs.append(float((_chosen(answer, half_rows) - expected).abs().mean()))
    bound = HALF_PRECISION_FACTOR * max(theirs)
    mean, their_mean = sum(ours) / len(ours), sum(theirs) / len(theirs)
    rule = (
        f"{str(dtype).removeprefix('torch.')}: a mean error ({mean:.2g}) at most "
        f"{HALF_PRECISION_FACTOR:g} times transformers' with the same rounding ({their_mean:.2g})"
    )
    matches = mean <= HALF_PRECISION_FACTOR * their_mean and all(error <= bound for error in ours)
    return Verdict(rule, ours, bound, matches)


def _report(answers: list[Probe], verdict: Verdict) -> None:
    print(f"\n{'Request':<15}{'Prompt':>7}{'Cached':>8}{'Error':>10}")
    for answer, error in zip(answers, verdict.errors, strict=True):
        mark = "ok" if error <= verdict.bound else "MISMATCH"
        sizes = f"{len(answer.prompt):>7}{answer.cached_tokens:>8}"
        print(f"{answer.name:<15}{sizes}{error:>10.1e}  {mark}")
    print(f"\nThe rule for {verdict.rule}.")
    if not any(answer.cached_tokens for answer in answers):
        print("No request hit the prefix cache, so only cold answers were checked.")
    print(f"The server {'matches' if verdict.matches else 'DOES NOT match'} transformers.")


def _report_cost(
    source: ModelSource, before: list[torch.Tensor], after: list[torch.Tensor]
) -> None:
    divergence, agreement = compare(torch.cat(before), torch.cat(after))
    print(
        f"--quantization {source.options.quantization} moves the model by a KL divergence of "
        f"{divergence:.2g}, and keeps its likeliest token at {agreement:.0%} of "
        f"{sum(map(len, before))} positions."
    )

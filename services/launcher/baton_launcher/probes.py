"""The requests that `baton verify` sends, chosen to cross pages, chunks and checkpoints."""

import asyncio
import logging
import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from itertools import repeat

from baton.errors import SetupError
from baton_launcher.client import RouterClient

log = logging.getLogger(__name__)

REPLY_TOKENS = 24
COLD_LENGTHS = (1, 2, 40, 65, 257, 700)
TIMEOUT_S = 600

_PASSAGE = (
    "Day {n}. The keeper of the lighthouse climbed {steps} steps, trimmed the wick, and wrote down "
    "that the wind had turned. A ferry passed at {hour} o'clock with {crates} crates of oranges "
    "for the market on the far shore. Nobody on board knew why the lamp burned by day. "
)
TEXT = "".join(
    _PASSAGE.format(n=n, steps=90 + 7 * n, hour=n % 12 + 1, crates=n * n + 3) for n in range(1, 25)
)


@dataclass(frozen=True)
class Probe:
    """One request, and what the server answered."""

    name: str
    prompt: list[int]
    reply: list[int]
    logprobs: list[float]
    cached_tokens: int


@dataclass(frozen=True)
class Findings:
    answers: list[Probe]
    dtype: str | None  # the workers', if the router tells and they all have the same


async def ask(url: str, api_key: str | None, tokens: list[int], name: str) -> Findings:
    """Of the server's model with this name, or else of its first."""
    with closing(RouterClient(url, api_key, timeout=TIMEOUT_S)) as client:
        return await asyncio.to_thread(_probe, client, tokens, name)


def _probe(client: RouterClient, tokens: list[int], name: str) -> Findings:
    """Cold prompts in one batch, then prompts that resume from what those left in the cache."""
    cards = client.call("/v1/models")["data"]
    served = next((card for card in cards if card["id"] == name), cards[0])
    if len(cards) > 1:
        log.info("Checking %s. --served-model-name picks another", served["id"])

    def complete(name: str, prompt: list[int], salt: str) -> Probe:
        body = {
            "model": served["id"],
            "prompt": prompt,
            "max_tokens": REPLY_TOKENS,
            "temperature": 0,
            "repetition_penalty": 1,
            "presence_penalty": 0,
            "ignore_eos": True,
            "logprobs": 0,
            "return_token_ids": True,
            "cache_salt": salt,
        }
        answer = client.call("/v1/completions", body)
        choice = answer["choices"][0]
        cached = (answer["usage"].get("prompt_tokens_details") or {}).get("cached_tokens", 0)
        logprobs = choice["logprobs"]["token_logprobs"]
        return Probe(name, prompt, choice["token_ids"], logprobs, cached)

    # The longest request is a prompt, its reply, as much text again, and a second reply.
    room = min(served.get("max_model_len") or len(tokens), len(tokens)) - 3 * REPLY_TOKENS
    if room < 2:
        raise SetupError(f"The check needs a --max-model-len of {3 * REPLY_TOKENS + 2} or more.")
    lengths = sorted({min(length, room) for length in COLD_LENGTHS})
    # New salts keep the cold prompts apart from each other and from any earlier run.
    salts = [secrets.token_hex(16) for _ in lengths]
    with ThreadPoolExecutor(len(lengths)) as threads:
        prompts = [tokens[:length] for length in lengths]
        cold = list(threads.map(complete, repeat("cold"), prompts, salts))

    first, more = cold[-1], tokens[-REPLY_TOKENS:]
    half = first.prompt[: len(first.prompt) // 2]
    follow_ups = {
        "repeated": first.prompt,
        "next turn": first.prompt + first.reply + more,
        "first branch": half + more,
        "second branch": half + more[::-1],
    }
    warm = [complete(*follow_up, salts[-1]) for follow_up in follow_ups.items()]
    try:
        dtypes = {worker["fingerprint"]["dtype"] for worker in client.call("/admin/workers")}
    except SetupError:
        dtypes = set()  # only the router's own machine, or its admin, may ask
    return Findings(cold + warm, dtypes.pop() if len(dtypes) == 1 else None)

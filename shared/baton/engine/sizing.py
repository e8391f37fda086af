"""Decides how many pages and slots a worker has."""

import logging
from dataclasses import dataclass

import psutil
import torch

from baton.cache.layout import CacheLayout
from baton.errors import SetupError
from baton.loading.source import ModelSource
from baton.models.model import Model
from baton.options import EngineOptions

log = logging.getLogger(__name__)

GIB = 1 << 30
CUDA_OVERHEAD_BYTES = 3 * GIB // 2  # the context, library workspaces and graphs
ACTIVATION_WIDTHS = 32  # a step's live activations per token, in multiples of the hidden size
LOGITS_COPIES = 4  # the logits, and what logprobs and masks make of them
CPU_CACHE_BYTES = 4 * GIB
SLOT_SHARE = 0.45
MAX_PAGES = 1 << 16  # of a default pool: more only lengthens the scans of eviction
MAX_SLOTS = 1 << 11


@dataclass(frozen=True)
class Sizes:
    pages: int
    slots: int
    seats: int  # sequences at once
    prefill_tokens: int  # in one step
    max_model_len: int

    @property
    def step_tokens(self) -> int:
        return self.prefill_tokens + self.seats


def choose_sizes(model: Model, source: ModelSource, options: EngineOptions) -> Sizes:
    """Call this with the weights loaded."""
    layout, on_gpu = model.layout.shard(model.rank.degree), model.device.type == "cuda"
    prefill_tokens = options.max_num_batched_tokens or (8192 if on_gpu else 512)
    if on_gpu:
        budget = room = _gpu_room(model, prefill_tokens, options)
    else:
        room = psutil.virtual_memory().available // model.rank.degree
        budget = min(int(room * options.gpu_memory_utilization / 3), CPU_CACHE_BYTES)

    slots = _choose_slots(layout, budget, options)
    seats = min(options.max_num_seqs, slots or options.max_num_seqs)
    state_bytes = (slots + 1) * layout.slot_bytes + (seats + 1) * layout.journal_bytes
    pages = min((budget - state_bytes) // layout.page_bytes - 1, MAX_PAGES)
    if options.kv_cache_tokens:
        pages = layout.pages_for(options.kv_cache_tokens)
    needed = state_bytes + (max(pages, 1) + 1) * layout.page_bytes
    if pages < 1 or needed > room:
        more = "raise --gpu-memory-utilization" if on_gpu else "free some memory"
        raise SetupError(
            f"Pages and slots need {needed / GIB:.1f} GiB and {max(room, 0) / GIB:.1f} GiB is left "
            f"beside the weights: lower --kv-cache-tokens or --state-slots, or {more}."
        )

    capacity, limit = pages * layout.page_tokens, source.max_model_len
    if capacity < limit and source.options.max_model_len:
        raise SetupError(
            f"The page pool holds {capacity} tokens, fewer than --max-model-len {limit}: "
            "lower that, or raise --kv-cache-tokens."
        )
    if capacity < limit:
        log.info("Sequences are limited to the %d tokens that the page pool holds", capacity)
    return Sizes(pages, slots, seats, prefill_tokens, min(limit, capacity))


def _choose_slots(layout: CacheLayout, budget: int, options: EngineOptions) -> int:
    if not layout.slot:
        return 0
    most = MAX_SLOTS if options.enable_prefix_caching else options.max_num_seqs
    return options.state_slots or max(min(int(budget * SLOT_SHARE) // layout.slot_bytes, most), 1)


def _gpu_room(model: Model, prefill_tokens: int, options: EngineOptions) -> int:
    """Counted from this process's own use, since others may be loading onto the same GPU."""
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    tokens = prefill_tokens + options.max_num_seqs
    working = tokens * model.hidden * ACTIVATION_WIDTHS * model.dtype.itemsize
    working += options.max_num_seqs * model.vocab * 4 * LOGITS_COPIES + CUDA_OVERHEAD_BYTES
    share = int(total * options.gpu_memory_utilization) - torch.cuda.memory_reserved()
    return min(share, free) - working

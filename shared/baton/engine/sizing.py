"""Divides a device's memory among a step, pages and slots. Plain numbers in, plain numbers out."""

import dataclasses
from collections.abc import Mapping
from dataclasses import astuple, dataclass

from msgspec.structs import replace

from baton.kernels.batch import SCAN_BLOCK_TOKENS
from baton.kernels.lora import RANK_BLOCK
from baton.options import EngineOptions
from baton.scheduler.step import MAX_SEGMENTS

GIB = 1 << 30
CUDA_OVERHEAD_BYTES = 3 * GIB // 2  # the context, library workspaces and graphs
ACTIVATION_WIDTHS = 32  # a step's live activations per token, in multiples of the hidden size
SCAN_SHARE = 2 / 3  # of those, live during a scan. Fitted: with a half, Kimi Linear ran 8 MB over
LOGITS_COPIES = 4  # the logits, and what logprobs and masks make of them
SCORING_ROWS = 256  # of logits that scoring a prompt takes, however small the batch
CPU_CACHE_BYTES = 4 * GIB
SLOT_SHARE = 0.45
MAX_PAGES = 1 << 16  # of a default pool: more only lengthens the scans of eviction
MAX_SLOTS = 1 << 11
# A step has room for so many drafts for each seat, up to STEP_DRAFTS. Their logits take memory.
SEAT_DRAFTS, STEP_DRAFTS = 3, 512

# The default sequences and prompt tokens of a step. On a GPU, the first needs FULL_BATCH_BYTES
# for the worker, and each of the others half as much as the one before.
GPU_BATCHES = (256, 8192), (128, 4096), (64, 2048), (32, 1024), (16, 512)
CPU_BATCH = 256, 512
FULL_BATCH_BYTES = 32 * GIB

# Default pools under these are cramped, and the default batch shrinks to spare them that.
ROOMY_TOKENS, ROOMY_SLOTS = 16384, 8
# And under these a worker is of no use.
LEAST_TOKENS, LEAST_SLOTS = 2048, 2


@dataclass(frozen=True)
class Footprint:
    """What one rank's share of a model takes, in bytes."""

    weights: int
    page: int
    slot: int
    journal: int
    hidden_state: int  # of one token
    logits: int  # of one row
    images: int  # the vision tower's working memory
    widened: int  # the largest quantized matrix, while a prefill step holds it in 16 bits
    page_tokens: int
    max_model_len: int
    needs_full_length: bool  # the user asked for that length, so a shorter one will not do
    row_tokens: int = 1  # the most in a decode row
    adapter: int = 0  # a LoRA adapter, for each block of ranks
    scratch: int = 0  # of a layer's kernels. Graphs and other steps each have their own
    gathering: int = 0  # one row's logits, on their way to the first rank
    scan_padding: int = 0  # one token of it. A scan pads each segment to a whole block


@dataclass(frozen=True)
class DeviceMemory:
    on_gpu: bool
    total: int
    free: int  # with this rank's weights not loaded
    held: int = 0  # of `free`, by this process beside its weights: the allocator's gaps


@dataclass(frozen=True)
class Sizes:
    pages: int
    slots: int
    seats: int  # sequences at once
    prefill_tokens: int  # in one step
    max_model_len: int
    row_tokens: int = 1  # the most in a decode row
    adapters: int = 0  # places for LoRA adapters
    adapter_rank: int = 0

    @property
    def decode_tokens(self) -> int:
        return decode_tokens(self.seats, self.row_tokens)

    @property
    def step_tokens(self) -> int:
        return self.prefill_tokens + self.decode_tokens


def decode_tokens(seats: int, row_tokens: int) -> int:
    """The most in the decode rows of a step."""
    drafts = min(seats * min(row_tokens - 1, SEAT_DRAFTS), max(STEP_DRAFTS, seats))
    return seats + max(drafts, row_tokens - 1)


@dataclass(frozen=True)
class Plan:
    sizes: Sizes  # the least that would do, if they do not fit
    needed: int  # bytes, with the weights
    allowed: int
    long_enough: bool  # false if --kv-cache-tokens is under --max-model-len
    roomy: bool
    rank: int = 0  # whose bytes those are

    @property
    def fits(self) -> bool:
        return self.needed <= self.allowed and self.long_enough


def plan_ranks(ranks: Mapping[int, tuple[Footprint, DeviceMemory]], options: EngineOptions) -> Plan:
    """Sizes that all these ranks have room for, or else the plan of the one that lacks most."""
    plans = [
        dataclasses.replace(plan_memory(*each, options), rank=rank) for rank, each in ranks.items()
    ]
    tightest = min(plans, key=lambda plan: (plan.fits, plan.allowed - plan.needed))
    if len(plans) == 1 or not tightest.fits:
        return tightest
    # A rank with room for more slots, or for a larger batch, than the others gives that to pages.
    least = _least([plan.sizes for plan in plans])
    batch = {"max_num_seqs": least.seats, "max_num_batched_tokens": least.prefill_tokens}
    agreed = replace(options, state_slots=least.slots or None, **batch)
    sizes = _least([plan_memory(*each, agreed).sizes for each in ranks.values()])
    return dataclasses.replace(tightest, sizes=sizes, roomy=all(plan.roomy for plan in plans))


def _least(sizes: list[Sizes]) -> Sizes:
    return Sizes(*map(min, zip(*map(astuple, sizes), strict=True)))


def plan_memory(model: Footprint, memory: DeviceMemory, options: EngineOptions) -> Plan:
    """With the largest default batch that leaves roomy pools, or else with the smallest."""
    batches = [CPU_BATCH]
    if memory.on_gpu:
        share = memory.total * options.gpu_memory_utilization
        batches = [each for n, each in enumerate(GPU_BATCHES) if share >= FULL_BATCH_BYTES >> n]
    for seqs, tokens in batches or GPU_BATCHES[-1:]:
        batch = options.max_num_seqs or seqs, options.max_num_batched_tokens or tokens
        plan = _plan_batch(model, memory, options, *batch)
        if plan.roomy:
            break
    return plan


def step_bytes(model: Footprint, seqs: int, tokens: int) -> int:
    """The working memory of the largest step on a GPU."""
    rows = decode_tokens(seqs, model.row_tokens)
    activations = (tokens + rows) * model.hidden_state * ACTIVATION_WIDTHS
    copies = max(rows * (LOGITS_COPIES - 1), SCORING_ROWS) * model.logits
    # With many short prompts, most of a scan is padding. It is freed before logits are computed.
    padding = seqs * MAX_SEGMENTS * SCAN_BLOCK_TOKENS * model.scan_padding
    lasting = rows * model.logits + (rows + SCORING_ROWS // 2) * model.gathering
    return lasting + max(activations + copies, int(activations * SCAN_SHARE) + padding)


def _plan_batch(
    model: Footprint, memory: DeviceMemory, options: EngineOptions, seqs: int, tokens: int
) -> Plan:
    allowed, fixed, step = memory.free, model.weights + memory.held, 0
    adapters = (options.max_loras, options.max_lora_rank) if options.enable_lora else (0, 0)
    fixed += adapters[0] * -(-adapters[1] // RANK_BLOCK) * model.adapter
    if memory.on_gpu:
        allowed = min(int(memory.total * options.gpu_memory_utilization), memory.free)
        step = step_bytes(model, seqs, tokens)
        fixed += step + CUDA_OVERHEAD_BYTES + model.widened + 2 * model.scratch
        fixed += max(model.images - _margin(memory, allowed), 0)
        budget = allowed - fixed
    else:
        budget = min(int((allowed - fixed) * options.gpu_memory_utilization / 3), CPU_CACHE_BYTES)

    def pages_for(length: int) -> int:
        if model.needs_full_length:
            length = model.max_model_len
        length = options.kv_cache_tokens or min(length, model.max_model_len)
        return -(-length // model.page_tokens)

    # Each pool has one row more than it gives out.
    def state_bytes(slots: int) -> int:
        return (slots + 1) * model.slot + (min(slots or seqs, seqs) + 1) * model.journal

    slots = options.state_slots if model.slot else 0
    if slots is None:
        most = MAX_SLOTS if options.enable_prefix_caching else seqs
        slots = min(max(int(budget * SLOT_SHARE) // model.slot, LEAST_SLOTS), most)
        # A CPU's budget is only a default: pages that were asked for may go beyond it.
        room = budget if memory.on_gpu or not options.kv_cache_tokens else allowed - fixed
        beside_pages = room - (pages_for(ROOMY_TOKENS) + 1) * model.page
        while slots > LEAST_SLOTS and state_bytes(slots) > beside_pages:
            slots -= 1
    pages = pages_for(LEAST_TOKENS)
    if not options.kv_cache_tokens:
        pages = max(min((budget - state_bytes(slots)) // model.page - 1, MAX_PAGES), pages)

    capacity = pages * model.page_tokens
    needed = fixed + state_bytes(slots) + (pages + 1) * model.page
    enough_slots = not model.slot or options.state_slots or slots >= min(ROOMY_SLOTS, seqs)
    enough_pages = pages >= pages_for(ROOMY_TOKENS)
    seats, longest = min(slots or seqs, seqs), min(model.max_model_len, capacity)
    return Plan(
        Sizes(pages, slots, seats, tokens, longest, model.row_tokens, *adapters),
        needed,
        allowed,
        long_enough=capacity >= model.max_model_len or not model.needs_full_length,
        roomy=bool(needed <= allowed and step <= budget and enough_slots and enough_pages),
    )


def _margin(memory: DeviceMemory, allowed: int) -> int:
    """What a large image may borrow beyond the worker's share, so that pools need not shrink.

    The default utilization leaves a byte unused for every nine, however many workers share it.
    """
    return min(allowed // 9, memory.free - allowed)

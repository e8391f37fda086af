"""The two ends of a decode row: where its tokens go, and which of its drafts are accepted."""

import torch
from torch import Tensor

from baton.kernels.batch import Batch, Progress
from baton.kernels.interface import REJECTED


def place_rows(batch: Batch, progress: Progress, page_tokens: int, skipped: int) -> None:
    plan, lengths = batch.plan, batch.row_start.diff()
    row = torch.repeat_interleave(lengths)
    at = torch.arange(len(row), dtype=row.dtype, device=row.device)
    nth = (at - batch.row_start[row] + skipped).minimum(plan.length[row] - 1)
    lag, seat = progress.rejected[plan.behind], plan.carried_from[row]
    position = (plan.position - lag)[row] + nth
    page = batch.pages[batch.row_pages[row] + position // page_tokens]
    carried = (seat > 0) & (nth == 0)
    batch.token[at] = torch.where(carried, progress.newest[seat], plan.tokens[row, nth])
    batch.position[at], batch.rotary[at] = position, position - plan.rotary_lag[row]
    batch.entry[at] = page * page_tokens + position % page_tokens
    batch.row_position.copy_(plan.position - lag + (plan.length - 1).clamp(0, skipped))
    batch.row_journaled.copy_((plan.journaled - lag).clamp(min=0))


def accept(sampled: Tensor, batch: Batch, progress: Progress) -> None:
    plan = batch.plan
    for row in (plan.length > 1).nonzero()[:, 0].tolist():
        own = sampled[batch.row_start[row] : batch.row_start[row + 1]]
        drafts, forced = plan.tokens[row, 1 : len(own)], int(plan.forced[row])
        agreed = own[:-1] == drafts
        if forced >= 0:
            own[:forced] = drafts[:forced]
            agreed = torch.arange(len(drafts), device=own.device) < forced
        accepted = int((agreed & ~torch.isin(drafts, plan.stops[row])).cumprod(0).sum())
        own[accepted + 1 :] = REJECTED
        progress.newest[batch.row_seat[row]] = own[accepted].clamp(min=0)
        progress.rejected[batch.row_seat[row]] = len(drafts) - accepted

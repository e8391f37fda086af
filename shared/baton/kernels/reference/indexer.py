"""The indexer of sparse attention: it scores a sequence's entries, and takes each token's best."""

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.batch import Batch
from baton.kernels.latent import Chosen, IndexSpec
from baton.kernels.reference.latent import AT_ONCE, runs, store, turn


def index(q: Tensor, x: Tensor, spec: IndexSpec, keys: Tensor, batch: Batch) -> Chosen:
    dim = keys.shape[2]
    key = F.layer_norm(x[:, None, :dim].float(), (dim,), spec.norm[0], spec.norm[1], spec.eps)
    store(keys, turn(key, spec.rotation, batch, spec.interleaved)[:, 0], batch)
    queries = turn(q.unflatten(1, (-1, dim)), spec.rotation, batch, spec.interleaved).to(q.dtype)
    return choose(queries, x[:, dim:], keys, batch, spec.most, spec.longest)


def choose(
    queries: Tensor,
    weights: Tensor,
    keys: Tensor,
    batch: Batch,
    most: int,
    longest: int,
    tokens_per_entry: int = 1,
) -> Chosen:
    size, counts = keys.shape[1], batch.pages.new_zeros(len(queries))
    entries = batch.pages.new_zeros((len(queries), most))
    for tokens, positions, pages in runs(batch, size * tokens_per_entry):
        own = keys[pages].flatten(0, 1).float()
        at_once = max(AT_ONCE // (len(own) * queries.shape[1]), 1)
        for group, at in zip(tokens.split(at_once), positions.split(at_once), strict=True):
            visible = (at + 1) // tokens_per_entry
            seen = own[: int(visible[-1])]
            scores = weights[group, None].float() @ (queries[group].float() @ seen.T).relu_()
            later = torch.arange(len(seen), device=at.device) >= visible[:, None]
            scores = scores[:, 0].masked_fill_(later, -torch.inf)
            best = scores.argsort(descending=True, stable=True)[:, :most].sort().values
            entries[group, : best.shape[1]] = (pages[best // size] * size + best % size).int()
            counts[group] = visible.clamp(max=most).int()
    return Chosen(entries, counts)

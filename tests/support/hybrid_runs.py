"""Runs a hybrid on packed sequences or in pieces, and compares what comes out."""

import copy
import itertools

import torch
import torch.nn.functional as F
import transformers

# The lengths of the sequences in each row.
ROWS = [[5, 1, 2, 67, 3], [30, 48]]
CACHE = "cache" if hasattr(transformers.Cache, "get_recurrent_states_to_keep") else "past_key_values"


def in_fp64(model):
    exact = copy.deepcopy(model).double()
    exact.set_experts_implementation("eager")
    return exact


def assert_close(found, wanted, tolerance=2e-4):
    """Of two tables of tensors, by norm and by worst element."""
    assert found.keys() == wanted.keys()
    for (name, right), size in itertools.product(wanted.items(), (torch.norm, lambda each: each.abs().max())):
        assert size(found[name] - right) <= tolerance * size(right) + 1e-9, name


def results(model, run):
    """The logits that `run(model)` returns, and the gradients of a loss that is a sum over their tokens."""
    model.zero_grad()
    logits = run(model).float()
    targets = torch.arange(logits.shape[0] * logits.shape[1], device=logits.device) % 1001
    F.cross_entropy(logits.flatten(0, 1), targets).backward()
    gradients = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    return {"logits": logits.detach(), **gradients}


def logits_of(ids, **options):
    return lambda model: model(ids, **{"use_cache": False, **options}).logits


def each_alone(ids, rows):
    def run(model):
        pieces = [each.split(row) for each, row in zip(ids, rows, strict=True)]
        return torch.cat([torch.cat([logits_of(each[None])(model) for each in row], 1) for row in pieces])

    return run


def packed(rows, device, *names):
    """What a collator passes. Attention goes by the positions."""
    lengths = [length for row in rows for length in row]
    boundaries = torch.tensor([0, *lengths]).cumsum(0).int()
    every = {
        "position_ids": torch.cat([torch.arange(each) for each in lengths]).view(len(rows), -1),
        "seq_idx": torch.arange(len(lengths))
        .repeat_interleave(torch.tensor(lengths))
        .view(len(rows), -1)
        .int(),
        "cu_seq_lens_q": boundaries,
        "cu_seq_lens_k": boundaries,
    }
    return {name: every[name].to(device) for name in names}


def in_pieces(model, cache, ids, lengths):
    """Bamba does not ask its cache for the positions."""
    positions = torch.arange(ids.shape[1], device=ids.device)[None] + cache.get_seq_length()
    pieces = zip(ids.split(lengths, 1), positions.split(lengths, 1), strict=True)
    return torch.cat([model(each, position_ids=at, **{CACHE: cache}).logits for each, at in pieces], 1)


def assert_as_accurate(found, stock, exact):
    """The errors of two whole models in 16 bits are independent, so either may be somewhat the larger."""
    for name, right in exact.items():
        for size in (torch.norm, lambda each: each.abs().max()):
            assert size(found[name] - right) <= 2 * size(stock[name] - right) + 0.03 * size(right), name

"""What `stretto.paged_attention` refuses, and how it works with the rest of PyTorch."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import stretto
from tests.support.paged_cases import FP8, Batch, ints

BF16 = torch.bfloat16
REQUESTS = [(70, 2), (5, 1), (130, 3)]


@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("name", "index", "value", "allowed"),
    [
        ("page_table", (2, 1), 8, r"in \[0, 7\]"),
        ("page_table", (0, 0), -1, r"in \[0, 7\]"),
        ("page_table", (1, 0), -(2**31), r"in \[0, 7\]"),
        ("lengths", (1,), 257, r"0 or in \[1, 256\]"),
        ("lengths", (1,), 2**31 - 1, r"0 or in \[1, 256\]"),
        ("lengths", (0,), -1, r"0 or in \[2, 256\]"),
        ("lengths", (2,), 2, r"0 or in \[3, 256\]"),
        ("query_starts", (0,), 1, r"in \[0, 0\]"),
        ("query_starts", (2,), 1, r"in \[2, 6\]"),
        ("query_starts", (2,), -(2**31), r"in \[2, 6\]"),
        ("query_starts", (3,), 7, r"in \[3, 6\]"),
    ],
)
def test_a_bad_entry_is_reported_and_the_next_call_works(device, dtype, name, index, value, allowed):
    batch = Batch(device, dtype, REQUESTS, size=8)
    bad = getattr(batch, name).clone()
    bad[index] = value
    place = ", ".join(map(str, index))
    with pytest.raises(IndexError, match=rf"`{name}\[{place}\]` in .* is {value}, but must be {allowed}"):
        batch.attend(**{name: bad})
        stretto.check()
    batch.check()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda b: {"q": b.q[None]}, ValueError, r"`q` has 4 dimension\(s\), but must be \[tokens, heads"),
        (lambda b: {"q": b.q[:, :3]}, ValueError, "`q` has 3 heads, which is not a positive multiple of"),
        (lambda b: {"q": b.q[..., :4]}, ValueError, "`k_pages` has a head size of 8, but `q` has 4"),
        (lambda b: {"q": b.q.half()}, TypeError, "`k_pages` is bfloat16, but `q` is float16. Cast `q`"),
        (lambda b: {"q": b.q.double()}, TypeError, "`q` is torch.float64"),
        (lambda b: {"k_pages": None}, TypeError, "`k_pages` must be a tensor"),
        (lambda b: {"k_pages": b.k_pages.transpose(1, 2)}, ValueError, r"pass its `transpose\(1, 2\)`"),
        (lambda b: {"k_pages": b.k_pages.to(torch.float8_e5m2)}, TypeError, "e5m2, but .* float8_e4m3fn"),
        (lambda b: {"v_pages": b.v_pages[1:]}, ValueError, "`v_pages` has shape .* the pages and the heads"),
        (lambda b: {"v_pages": b.v_pages.float()}, TypeError, "`v_pages` is float32, but `k_pages` is"),
        (lambda b: {"v_pages": b.v_pages.to(FP8)}, ValueError, r"needs `v_scales`.* \[8, 2, 64\]"),
        (lambda b: {"k_pages": b.k_pages.to(FP8), "k_scales": torch.ones(8)}, ValueError, "`k_scales` has"),
        (
            lambda b: {"page_table": b.page_table.long()},
            TypeError,
            "`page_table` is int64, but must be int32",
        ),
        (lambda b: {"page_table": b.page_table.to("meta")}, ValueError, "`page_table` is on meta"),
        (lambda b: {"page_table": b.page_table[:, :1].expand(3, 2**23)}, ValueError, "at most 4194304 pages"),
        (lambda b: {"lengths": b.lengths[1:]}, ValueError, "`lengths` has 2 entries, but `page_table` has 3"),
        (lambda b: {"lengths": [70, 5, 130]}, TypeError, "`lengths` must be a tensor, but is list"),
        (lambda b: {"query_starts": None}, ValueError, "`q` has 6 tokens, but .* pass `query_starts`"),
        (lambda b: {"query_starts": ints([0, 6])}, ValueError, "`query_starts` has 2 entries, but must"),
        (lambda b: {"sinks": torch.ones(2)}, ValueError, "for each of the 4 heads of `q`"),
        (lambda b: {"window": 16}, TypeError, r"`window` is 16, but must be \(left, right\)"),
        (lambda b: {"window": (-1, 0)}, ValueError, "`window` holds -1"),
        (lambda b: {"window": (1, -2)}, ValueError, "`window` holds -2"),
        (lambda b: {"softcap": 0.0}, ValueError, "`softcap` is 0"),
        (lambda b: {"scale": float("nan")}, ValueError, "`scale` is nan"),
    ],
)
def test_bad_arguments(change, error, message):
    batch = Batch("cpu", BF16, REQUESTS, size=8)
    with pytest.raises(error, match=message):
        batch.attend(**change(batch))


def test_a_backward_pass_raises():
    batch = Batch("cpu", BF16, REQUESTS, size=8)
    out, _ = batch.attend(q=batch.q.clone().requires_grad_())
    assert torch.equal(out, batch.attend()[0])
    with pytest.raises(NotImplementedError, match="paged_attention has no backward pass"):
        out.sum().backward()


def test_autocast_gives_the_queries_the_dtype_of_the_pages():
    batch = Batch("cpu", BF16, REQUESTS, size=8)
    with torch.autocast("cpu", BF16):
        out, _ = batch.attend(q=batch.q.float())
    assert out.dtype == BF16 and torch.equal(out, batch.attend()[0])


def test_one_compiled_graph_writes_and_attends_at_every_size():
    def step(q, k, k_pages, v_pages, page_table, lengths, slots):
        stretto.write_pages(k, -k, k_pages, v_pages, slots)
        return stretto.paged_attention(q, k_pages, v_pages, page_table, lengths, window=(9, 0))

    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(step, backend=counter, fullgraph=True)
    for count in (3, 5, 6):
        batch = Batch("cpu", BF16, [(20, 1)] * count, size=8)
        k, tables = (
            torch.randn(count, 2, 8),
            (batch.page_table, batch.lengths, batch.page_table[:, 0] * 64 + 19),
        )
        found = compiled(batch.q, k, batch.k_pages.clone(), batch.v_pages.clone(), *tables)
        assert torch.equal(found, step(batch.q, k, batch.k_pages, batch.v_pages, *tables))
    assert counter.frame_count == 2, "the first graph is for one size, and the second for all"

"""A small call, at ragged sizes, of every kind of operation, for tests of how and where kernels run.

Together the calls launch every kernel, which test_every_kernel.py checks.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

import stretto
from bench.ops.moe.virtual_ranks import InTurns, virtual_contexts
from stretto import recurrent
from stretto._core import kernel_listing, rollback, runtime
from stretto._ops.quantize.quantize import searched
from stretto.flex_attention import create_block_mask
from tests.support import attention_cases, loss_cases, moe_cases, polar_reference, recurrences
from tests.support.accuracy import TILES, randn, tuning, weight
from tests.support.epilogue_cases import CASES, arguments_for, eager_linear
from tests.support.formats import rounded
from tests.support.layer_cases import (
    after_arguments,
    eager_after,
    eager_before,
    fused_after,
    fused_before,
    with_head_norms,
)
from tests.support.loss_cases import EAGER, early, logprobs, recomputed
from tests.support.loss_cases import problem as head_problem
from tests.support.moe_ranks import joined
from tests.support.precision_cases import mlp_problem, our_mlp, our_moe, plain_mlp

BF16 = torch.bfloat16
# Loose bounds on the relative error, at least twice its usual size. The accuracy tests have tight ones.
IN_16_BITS, IN_8_BITS = 0.02, 0.2
# So many tokens that on Hopper each block of a GEMM takes several tiles, and its ring buffers wrap around.
SEVERAL_WAVES = 20011


def _with_gradients(function, arguments, upstream_for):
    arguments = tree_map_only(torch.Tensor, lambda t: t.detach().requires_grad_(t.requires_grad), arguments)
    results = tree_leaves(function(*arguments))
    leaves = [each for each in tree_leaves(arguments) if each is not None and each.requires_grad]
    gradients = torch.autograd.grad(results, leaves, upstream_for(results)) if leaves else ()
    return [*(each.detach() for each in results), *gradients]


@dataclasses.dataclass
class Workload:
    ours: Callable
    reference: Callable | None
    arguments: list
    tolerance: float = IN_16_BITS
    upstream: list | None = None

    def step(self):
        """Returns the results and then the gradients. After the first step, any thread may call it."""
        return _with_gradients(self.ours, self.arguments, self._upstream_for)

    def tensors(self):
        return [each for each in tree_leaves(self.arguments) if each is not None]

    def _upstream_for(self, results):
        if self.upstream is None:
            self.upstream = [torch.randn_like(each) for each in results]
        return self.upstream

    def assert_right(self):
        """Compares a step with its reference, which runs on the CPU so that a sanitizer skips it."""

        def widened(tensor):
            wide = tensor.detach().cpu()
            return wide.double().requires_grad_(tensor.requires_grad) if wide.is_floating_point() else wide

        found = self.step()
        arguments = tree_map_only(torch.Tensor, widened, self.arguments)
        exact = _with_gradients(self.reference, arguments, lambda _: list(map(widened, self.upstream)))
        for position, (ours, wanted) in enumerate(zip(found, exact, strict=True)):
            error = (widened(ours) - wanted).norm() / wanted.norm()
            assert ours.shape == wanted.shape and error <= self.tolerance, f"tensor {position}: {error:.3g}"

    def kernels(self):
        """What a step would launch on Hopper. The arguments must be on the meta device."""
        with kernel_listing.recording() as found:
            self.step()
        return found


def frozen(arguments):
    return tree_map_only(torch.Tensor, torch.Tensor.detach, arguments)


def with_epilogue(epilogue):
    return lambda x, weights, *operands: stretto.linear(x, weights, epilogue, *operands)


def linear(device, tokens, name, columns=264, k=200, dtype=BF16):
    arguments = arguments_for(CASES[name], (tokens,), columns, k, dtype, device)
    return Workload(with_epilogue(CASES[name]), eager_linear(CASES[name]), arguments)


def linear_by_columns(device, tokens):
    """x is M-major."""
    x = randn(200, -(-tokens // 8) * 8, dtype=BF16, device=device, grad=False)[:, :tokens].T
    arguments = [x, [weight(264, 200, BF16, device, grad=False)]]
    return Workload(with_epilogue(torch.tanh), eager_linear(torch.tanh), arguments)


def mlp(device, tokens, precision=None):
    arguments = mlp_problem(device, BF16, tokens, 136, 328)
    return Workload(our_mlp(precision), plain_mlp, arguments, IN_8_BITS if precision else IN_16_BITS)


def before_attention(device, tokens):
    return Workload(fused_before, eager_before, with_head_norms(device, BF16, length=tokens // 2))


def after_attention(device, tokens):
    return Workload(fused_after, eager_after, after_arguments(device, BF16, tokens))


def attention(device, tokens, size, is_packed=False, has_bias=False):
    """Sequences of 150 tokens, with sinks. A bias takes the general path."""
    batch = max(tokens // 600, 2)
    arguments = attention_cases.operands(device, BF16, batch, queries=150, size=size)
    arguments += [
        randn(4, dtype=BF16, device=device),
        randn(150, 150, dtype=BF16, device=device) if has_bias else None,
    ]
    packing = attention_cases.boundaries([150] * batch, device) if is_packed else None

    def ours(query, key, value, sinks, bias):
        tensors = [
            each.transpose(0, 1).flatten(1, 2)[None] if is_packed else each for each in (query, key, value)
        ]
        out = stretto.attention(
            *tensors, bias, is_causal=True, enable_gqa=True, sinks=sinks, cu_seqlens=packing
        )
        return out[0].unflatten(1, (batch, 150)).transpose(0, 1) if is_packed else out

    def reference(query, key, value, sinks, bias):
        return attention_cases.reference(query, key, value, bias, sinks=sinks, is_causal=True)[0]

    return Workload(ours, reference, arguments)


def attention_mods(device, tokens, size):
    """A trained bias whose index needs a check, under a BlockMask that is built in the call."""
    arguments = attention_cases.operands(device, BF16, max(tokens // 600, 2), queries=150, size=size)

    def mods(bias):
        return (
            lambda s, b, h, i, j: s + bias[h, (i - j).abs()],
            lambda b, h, i, j: (j <= i) & (j // 128 == i // 128),
        )

    def ours(query, key, value, bias):
        score_mod, mask_mod = mods(bias)
        mask = create_block_mask(mask_mod, None, None, 150, 150, query.device)
        return stretto.attention(query, key, value, score_mod, mask, enable_gqa=True)

    def reference(query, key, value, bias):
        score_mod, mask_mod = mods(bias)
        return attention_cases.reference(query, key, value, score_mod=score_mod, mask_mod=mask_mod)[0]

    return Workload(ours, reference, [*arguments, randn(4, 150, dtype=BF16, device=device)])


def paged_attention(device, tokens, size, page_dtype=BF16, exact=True):
    """Writes the keys of requests of 150 tokens to their pages, and attends from the last 50 of each."""
    count = max(tokens // 600, 2)
    arguments = [each.detach() for each in attention_cases.operands(device, BF16, count, 4, 2, 50, 150, size)]
    table = torch.randperm(3 * count).view(count, 3)
    slots = (table[:, torch.arange(150) // 64] * 64 + torch.arange(150) % 64).flatten()
    tables = table, torch.full((count,), 150), torch.arange(count + 1) * 50
    slots, *tables = (each.to(device, torch.int32) for each in (slots, *tables))

    def ours(*tensors):
        q, k, v = (each.transpose(1, 2).flatten(0, 1) for each in tensors)
        pages = k.new_empty((2, 3 * count, 2, 64, size), dtype=page_dtype)
        both = k.new_empty(pages.shape[:-1], dtype=torch.float32)
        scales = {} if page_dtype == BF16 else {"k_scales": both[0], "v_scales": both[1]}
        stretto.write_pages(k, v, *pages, slots, **scales)
        out = stretto.paged_attention(q, *pages, *tables, exact=exact, **scales)
        return out.unflatten(0, (count, 50)).transpose(1, 2)

    def reference(*tensors):
        return attention_cases.reference(*tensors, is_causal=True, q_offset="end")[0]

    return Workload(ours, reference, arguments, IN_16_BITS if page_dtype == BF16 else IN_8_BITS)


def recurrences_of_a_layer(device, tokens):
    """A convolution, the delta rule and a gated norm on two packed sequences, and Mamba-3 beside them."""
    tokens = min(tokens, 40)
    starts = attention_cases.boundaries([tokens // 3, tokens - tokens // 3], device)
    shapes = (1, tokens, 32), (32, 4), (1, tokens, 4), (8,), (4, 8)
    arguments = [randn(*shape, dtype=torch.float32, device=device) for shape in shapes]

    def ours(x, taps, gates, gain, bias):
        v = recurrent.causal_conv1d(x, taps, activation="silu", cu_seqlens=starts)[0].unflatten(-1, (4, 8))
        k, steps = v[:, :, :2], gates.sigmoid().mT
        out, _ = recurrent.chunk_kda(
            k, k, v, -steps.mT, steps.mT, use_qk_l2norm_in_kernel=True, cu_seqlens=starts
        )
        turned = recurrent.mamba3_siso_combined(
            k, k, v, -steps, steps, steps, bias, bias, v[..., :2], cu_seqlens=starts
        )
        return recurrent.gated_rms_norm(out, turned, gain)

    def alone(x, taps, gates, gain, bias):
        v = recurrences.causal_conv(x, taps)[0].unflatten(-1, (4, 8))
        k, steps = v[:, :, :2], gates.sigmoid().mT
        out, _ = recurrences.delta_rule(k, k, v, -steps.mT, steps.mT, use_qk_l2norm_in_kernel=True)
        turned, _ = recurrences.mamba3_siso(k, k, v, -steps, steps, steps, bias, bias, v[..., :2])
        return recurrences.gated_norm(out, turned, gain, 1e-6)

    def reference(x, taps, gates, gain, bias):
        parts = slice(tokens // 3), slice(tokens // 3, None)
        return torch.cat([alone(x[:, each], taps, gates[:, each], gain, bias) for each in parts], 1)

    return Workload(ours, reference, arguments)


def chunked_recurrences(device, tokens):
    """Kimi Delta Attention with its gate, Gated DeltaNet and Mamba-2, on two packed sequences."""
    tokens = min(tokens, 100)
    starts = attention_cases.boundaries([tokens // 3, tokens - tokens // 3], device)
    shapes = *[(1, tokens, 1, 32)] * 2, *[(1, tokens, 2, 32)] * 2, (1, tokens, 2)
    arguments = [randn(*shape, dtype=BF16, device=device) for shape in shapes]
    arguments += [randn(size, dtype=torch.float32, device=device) for size in (2, 64)]
    norms = {"use_qk_l2norm_in_kernel": True}

    def ours(q, k, v, g, steps, rates, bias):
        steps, gate = steps.float().sigmoid(), {"use_gate_in_kernel": True, "A_log": rates, "dt_bias": bias}
        return (
            recurrent.chunk_kda(q, k, v, g, steps, cu_seqlens=starts, **norms, **gate)[0],
            recurrent.chunk_gated_delta_rule(q, k, v, -steps, steps, cu_seqlens=starts, **norms)[0],
            recurrent.mamba_chunk_scan_combined(v, steps, -rates.exp(), k, q, D=rates, cu_seqlens=starts),
        )

    def alone(q, k, v, g, steps, rates, bias):
        steps = steps.sigmoid()
        return (
            recurrences.delta_rule(q, k, v, recurrences.log_decay(g, rates, bias), steps, **norms)[0],
            recurrences.delta_rule(q, k, v, -steps, steps, **norms)[0],
            recurrences.mamba2(v, steps, -rates.exp(), k, q, rates)[0],
        )

    def reference(*tensors):
        parts = slice(tokens // 3), slice(tokens // 3, None)
        results = [alone(*(each[:, part] for each in tensors[:5]), *tensors[5:]) for part in parts]
        return [torch.cat(each, 1) for each in zip(*results, strict=True)]

    return Workload(ours, reference, arguments)


def rotating_recurrence(device, tokens):
    """Mamba-3 on two packed sequences."""
    tokens = min(tokens, 100)
    starts = attention_cases.boundaries([tokens // 3, tokens - tokens // 3], device)
    shapes = (1, tokens, 1, 32), *[(1, tokens, 2, 32)] * 2, (1, 2, tokens), (2, 32)
    arguments = [randn(*shape, dtype=BF16, device=device) for shape in shapes]

    def applied(scan, k, v, z, steps, bias, **options):
        steps = steps.to(torch.promote_types(steps.dtype, torch.float32)).sigmoid() / 4
        return scan(k, k, v, -steps, steps, steps, bias, bias, z[..., :8], Z=z, **options)

    def reference(k, v, z, steps, bias):
        parts = slice(tokens // 3), slice(tokens // 3, None)
        alone = [
            applied(recurrences.mamba3_siso, k[:, part], v[:, part], z[:, part], steps[..., part], bias)[0]
            for part in parts
        ]
        return torch.cat(alone, 1)

    return Workload(
        functools.partial(applied, recurrent.mamba3_siso_combined, cu_seqlens=starts), reference, arguments
    )


def head_norm(device, tokens):
    shapes = (tokens, 40), (tokens, 40), (40,)
    arguments = [randn(*shape, dtype=BF16, device=device) for shape in shapes]
    return Workload(recurrent.gated_rms_norm, functools.partial(recurrences.gated_norm, eps=1e-6), arguments)


def rotating_step(device, _tokens):
    shapes = (3, 1, 1, 40), (3, 1, 2, 32), (3, 2, 1), (2, 40), (3, 2, 32, 40)
    arguments = [randn(*shape, dtype=torch.float32, device=device, grad=False) for shape in shapes]

    def applied(scan, k, v, steps, bias, state, **options):
        states = state[..., 0, :8], state, state[:, :, 1], state[..., 2]
        steps = steps.sigmoid()
        out, _, *others = tree_leaves(
            scan(k, k, v, -steps, steps, steps, bias, bias, v[..., :8], Input_States=states, **options)
        )
        return out, *others

    ours = functools.partial(applied, recurrent.mamba3_siso_combined, return_final_states=True)
    return Workload(ours, functools.partial(applied, recurrences.mamba3_siso), arguments)


def short_convolution(device, tokens):
    """Two packed sequences."""
    tokens = min(tokens, 700)
    lengths = [tokens // 3, tokens - tokens // 3]
    starts = attention_cases.boundaries(lengths, device)

    def ours(x, taps, bias):
        return recurrent.causal_conv1d(x, taps, bias, activation="silu", cu_seqlens=starts)[0]

    def reference(x, taps, bias):
        return torch.cat([recurrences.causal_conv(each, taps, bias)[0] for each in x.split(lengths, 1)], 1)

    shapes = (1, tokens, 40), (40, 4), (40,)
    return Workload(ours, reference, [randn(*shape, dtype=BF16, device=device) for shape in shapes])


def long_recurrence(device, _tokens):
    """One head of Gated DeltaNet, on so many tokens that they are cut into segments."""
    shapes = (1, 4096, 1, 32), (1, 4096, 1, 32), (1, 4096, 1)
    arguments = [randn(*shape, dtype=BF16, device=device, grad=False) for shape in shapes]

    def applied(rule):
        return lambda k, v, steps: rule(
            k, k, v, -steps.abs() / 1024, steps.abs() / 64, use_qk_l2norm_in_kernel=True
        )[0]

    return Workload(applied(recurrent.chunk_gated_delta_rule), applied(recurrences.delta_rule), arguments)


def recurrent_steps(device, _tokens):
    """One decoding step of Gated DeltaNet and one of Mamba-2."""
    shapes = (3, 1, 1, 40), (3, 1, 2, 32), (3, 1, 2), (3, 2, 32, 40)
    arguments = [randn(*shape, dtype=torch.float32, device=device, grad=False) for shape in shapes]

    def ours(k, v, steps, state):
        steps, own = steps.sigmoid(), state.clone()
        dt, rates = steps[:, 0, :, None].expand(3, 2, 32), steps.new_full((), -1).expand(2, 32, 40)
        return (
            *recurrent.fused_recurrent_kda(
                k, k, v, -steps, steps, initial_state=state.mT, output_final_state=True
            ),
            recurrent.selective_state_update(own, v[:, 0], dt, rates, k[:, 0], k[:, 0]).unsqueeze(1),
            own,
        )

    def reference(k, v, steps, state):
        steps = steps.sigmoid()
        return (
            *recurrences.delta_rule(k, k, v, -steps, steps, initial_state=state.mT),
            *recurrences.mamba2(v, steps, -torch.ones(2), k, k, initial_states=state),
        )

    return Workload(ours, reference, arguments)


def head(device, tokens, function):
    """A call of the LM head with two chunks and some ignored tokens."""
    arguments = head_problem(device, BF16, (tokens,), width=264, bias=True)
    return Workload(functools.partial(function, chunk_tokens=tokens * 2 // 3), EAGER[function], arguments)


def weighted_head(device, tokens):
    def loss(x, w, target, bias, weights):
        found, metrics = stretto.linear_cross_entropy(
            x, w, target, bias=bias, class_weights=weights, return_metrics=True
        )
        return found + metrics.entropy

    def reference(x, w, target, bias, weights):
        entropy = loss_cases.eager_logprobs(x, w, target, bias)[1].detach()
        return loss_cases.eager_loss(x, w, target, bias, class_weights=weights) + entropy

    arguments = head_problem(device, BF16, (tokens,), width=264, bias=True)
    return Workload(loss, reference, [*arguments, torch.rand(len(arguments[1])).to(device)])


def top_logprobs(device, tokens):
    def listed(x, w, target, _):
        return stretto.token_logprobs(x, w, target, top_k=3, chunk_tokens=tokens * 2 // 3).top_logprobs

    def reference(x, w, target, _):
        return loss_cases.eager_top_logprobs(x, w, target, None, (x @ w.T).topk(3).indices)

    return Workload(listed, reference, head_problem(device, BF16, (tokens,), width=264))


def distillation(device, tokens, beta):
    ours, reference = (
        functools.partial(each, beta=beta, chunk_tokens=tokens * 2 // 3)
        for each in (loss_cases.distillation, loss_cases.eager_distillation)
    )
    arguments = loss_cases.distillation_problem(device, BF16, tokens=(tokens,), width=264, bias=True)
    return Workload(lambda *given: ours(*given)[0], lambda *given: reference(*given)[0], arguments)


def moe(device, tokens, precision=None):
    arguments = moe_cases.problem(device, BF16, tokens, width=264, inner=136, experts=5)
    arguments[1].masked_fill_(arguments[1] == 2, -1)  # An expert without rows.
    tolerance = IN_8_BITS if precision else IN_16_BITS
    return Workload(our_moe(precision), moe_cases.reference, arguments, tolerance)


class _OverRanks(torch.autograd.Function):
    """Three ranks take turns on one stream, so none waits for another, even if kernels run one at a time."""

    @staticmethod
    def forward(ctx, *arguments):
        x, ids, _, _, w2 = arguments
        sizes = {"hidden": x.shape[1], "intermediate": w2.shape[2], "experts": len(w2), "top_k": ids.shape[1]}
        # The first rank receives more rows than fit in one pass. With an even capacity, ids are copied 16
        # bytes at a time.
        plan = stretto.plan_moe(tokens=2 * -(-len(x) // 6), ranks=3, pass_load=1, **sizes)
        with torch.enable_grad():
            shares = list(zip(*(each.tensor_split(3) for each in arguments), strict=True))
            ctx.call = InTurns(virtual_contexts(plan, str(x.device)), shares)
        return torch.cat(ctx.call.forward())

    @staticmethod
    def backward(ctx, dy):
        dx, *others = joined(ctx.call.backward(dy.tensor_split(3)))
        return dx, None, *others


def moe_over_ranks(device, tokens, width=264):
    arguments = moe_cases.problem(device, BF16, tokens, width, inner=136, experts=6)
    return Workload(_OverRanks.apply, moe_cases.reference, arguments)


def muon_step(parameter, gradient):
    stepped = torch.nn.Parameter(parameter.clone())
    stepped.grad = gradient
    stretto.optim.Muon([stepped], lr=1.0, weight_decay=0.5, method="gram").step()
    return stepped.detach()


def _matrices(device, tokens, *shape):
    return randn(1 + tokens // 400, *shape, dtype=BF16, device=device, grad=False)


def muon(device, tokens):
    def reference(parameter, gradient):
        direction = polar_reference.exact(gradient, [polar_reference.TORCH_STEP] * 5)
        return 0.5 * parameter - (328 / 136) ** 0.5 * direction

    parameter, gradient = (_matrices(device, tokens, 328, 136) for _ in range(2))
    return Workload(muon_step, reference, [parameter / 16, gradient])


def rational_polar(device, tokens):
    """The short side spans two cluster tiles of 256, so the inverse has a panel off its diagonal."""
    return Workload(
        functools.partial(stretto.polar, method="rational"),
        lambda x: polar_reference.exact(x, polar_reference.rational),
        [_matrices(device, tokens, 264, 520)],
    )


def quantize(device, tokens, format, columns):
    return Workload(
        lambda values: stretto.quantize(values, format).dequantize(),
        lambda values: rounded(values, format).to(BF16).double(),
        [randn(tokens, columns, dtype=BF16, device=device, grad=False)],
        tolerance=0,
    )


def search_scales(device, tokens):
    """Values that NVFP4 holds must come back. An identity as the factor changes nothing."""
    values = torch.tensor([-6, 4, 0.5, 3, 0, -1.5, 2, 1], dtype=BF16).repeat(tokens, 5).to(device)
    factor = torch.eye(40, device=device)
    return Workload(
        lambda values: torch.stack([searched(values, each).dequantize() for each in (None, factor)]),
        lambda values: torch.stack([values, values]),
        [values],
        tolerance=0,
    )


def clear_if(device, tokens):
    def cleared_and_kept(values):
        copies = values.clone(), values.clone()
        for flag, copy in zip((1.0, 0.0), copies, strict=True):
            rollback.clear_if(torch.full((), flag, device=device), copy[1:].unbind())
        return copies

    def reference(values):
        return F.pad(values[:1], (0, 0, 0, len(values) - 1)), values

    return Workload(
        cleared_and_kept,
        reference,
        [randn(min(tokens, 301), 37, dtype=BF16, device=device, grad=False)],
        tolerance=0,
    )


def _from_nvfp4(ours, reference, tensors, weights):
    def with_weights(function, convert):
        return lambda given, plain: function(*given, *(convert(each, "nvfp4") for each in plain))

    arguments = frozen([tensors, weights])
    return Workload(with_weights(ours, stretto.quantize), with_weights(reference, rounded), arguments)


def gemv(device, tokens):
    """An MLP on the NVFP4 GEMV.

    Only its second GEMM has scales that are aligned for TMA, and splits K within a cluster.
    """
    x, *weights, _ = mlp_problem(device, BF16, 1 + tokens % 128, 192, 2304)
    return _from_nvfp4(
        lambda x, gate, up, down: stretto.mlp(x, (gate, up), CASES["swiglu"], down),
        lambda x, gate, up, down: F.linear(CASES["swiglu"](F.linear(x, gate), F.linear(x, up)), down),
        [x],
        weights,
    )


def gemv_of_experts(device, tokens):
    *routed, w13, w2 = moe_cases.problem(device, BF16, 1 + tokens % 128, 320, 192)
    return _from_nvfp4(stretto.moe, moe_cases.reference, routed, [w13, w2])


def decoded(function, *arguments, settled=()):
    """Calls `function` as an exact engine's step would, whose weights are `settled`."""
    with runtime.decoding(runtime.decoding_with(settled)):
        return runtime.exactly(function, *arguments)


def decoding(device, tokens, workload, **options):
    """The forward pass of another workload, with few rows."""
    found = workload(device, 2 + tokens % 128, **options)
    return Workload(
        functools.partial(decoded, found.ours), found.reference, frozen(found.arguments), found.tolerance
    )


# Each workload takes a device and a number of tokens. Those without tokens scale their work by that number.
WORKLOADS = {
    "linear": functools.partial(linear, name="residual_norm"),
    "linear_by_columns": linear_by_columns,
    "general_path": functools.partial(linear, name="layer_norm", columns=1203, k=37),
    "mlp": mlp,
    "mlp_fp8": functools.partial(mlp, precision="fp8"),
    "before_attention": before_attention,
    "after_attention": after_attention,
    "attention": functools.partial(attention, size=56),
    "attention_packed": functools.partial(attention, size=128, is_packed=True),
    "attention_wide": functools.partial(attention, size=256, is_packed=True),
    "attention_general": functools.partial(attention, size=20, has_bias=True),
    "attention_mods": functools.partial(attention_mods, size=128),
    "attention_mods_general": functools.partial(attention_mods, size=20),
    "paged": functools.partial(paged_attention, size=128),
    "paged_fp8_in_parts": functools.partial(
        paged_attention, size=48, page_dtype=torch.float8_e4m3fn, exact=False
    ),
    "paged_general": functools.partial(paged_attention, size=20),
    "recurrences": recurrences_of_a_layer,
    "recurrences_chunked": chunked_recurrences,
    "recurrences_convolution": short_convolution,
    "recurrences_long": long_recurrence,
    "recurrences_norm": head_norm,
    "recurrences_rotating": rotating_recurrence,
    "recurrences_rotating_step": rotating_step,
    "recurrences_step": recurrent_steps,
    "loss": functools.partial(head, function=early),
    "loss_by_token": functools.partial(head, function=recomputed),
    "token_logprobs": functools.partial(head, function=logprobs),
    "loss_weighted": weighted_head,
    "top_logprobs": top_logprobs,
    "distillation": functools.partial(distillation, beta=0.0),
    "moe": moe,
    "moe_fp8": functools.partial(moe, precision="fp8"),
    "moe_over_ranks": moe_over_ranks,
    "moe_over_ranks_odd_width": functools.partial(moe_over_ranks, width=37),
    "muon": muon,
    "rational_polar": rational_polar,
    "quantize_mxfp8": functools.partial(quantize, format="mxfp8", columns=200),
    "quantize_odd_width": functools.partial(quantize, format="fp8", columns=131),
    "search_scales": search_scales,
    "clear_if": clear_if,
    "narrow_before_attention": functools.partial(decoding, workload=before_attention),
    "narrow_after_attention": functools.partial(decoding, workload=after_attention),
    "narrow_fp8": functools.partial(decoding, workload=mlp, precision="fp8"),
    "paged_decoding": functools.partial(decoding, workload=paged_attention, size=64),
    "gemv": gemv,
    "gemv_of_experts": gemv_of_experts,
}


@functools.cache
def planned(name, tokens=301):
    return WORKLOADS[name]("meta", tokens).kernels()


@functools.cache
def _compile_all():
    """Compiles all workloads' kernels in parallel, which is much faster than at their first launches."""
    calls = itertools.product(WORKLOADS, (301, SEVERAL_WAVES))
    kernel_listing.compile_all([kernel for call in calls for kernel in planned(*call)])


def build(name, device, tokens=301):
    if device != "cpu":
        _compile_all()
    return WORKLOADS[name](device, tokens)


# The planner picks only a few of the tiles for problems this small, so the others are forced.
FORCED_TILES = [
    *(("linear", tile) for tile in TILES),
    ("moe", "256-cooperative-alone"),
    ("moe_over_ranks", "256-cooperative"),
]


@functools.cache
def planned_in_forced_tiles():
    found = []
    for name, tile in FORCED_TILES:
        with tuning(**TILES[tile]):
            found += WORKLOADS[name]("meta", 301).kernels()
    return found

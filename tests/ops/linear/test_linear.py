"""The three equations that define `linear` and `mlp`, with their gradients."""

import contextlib

import pytest
import torch
import torch.nn.functional as F

import stretto
from stretto import fn
from tests.support.accuracy import DTYPES, TILES, compare, randn, tuning, weight
from tests.support.epilogue_cases import CASES, arguments_for, eager_linear

BF16 = torch.bfloat16


def check_linear(epilogue, arguments, dtype, **options):
    found, eager = compare(
        lambda x, w, *operands: stretto.linear(x, w, epilogue, *operands),
        eager_linear(epilogue),
        arguments,
        dtype,
        **options,
    )
    return found, eager


def check_mlp(activation, arguments, dtype, **options):
    x, weights, *operands = arguments
    w_out = weight(x.shape[-1], weights[0].shape[0], weights[0].dtype, x.device)
    compare(
        lambda x, w, w_out, *operands: stretto.mlp(x, w, activation, w_out, *operands),
        lambda x, w, w_out, *operands: eager_linear(activation)(x, w, *operands) @ w_out.T,
        [x, weights, w_out, *operands],
        dtype,
        **options,
    )


@pytest.mark.parametrize("dtype", [BF16, torch.float32])
@pytest.mark.parametrize("name", CASES)
def test_vocabulary(device, dtype, name):
    arguments = arguments_for(CASES[name], (3, 50), 576, 72, dtype, device)
    found, eager = check_linear(CASES[name], arguments, dtype)
    for ours, theirs in zip(found, eager, strict=True):
        assert ours.dtype == theirs.dtype or (ours.dtype == torch.float32 and ours.shape[-3:] != (3, 50, 576))


@pytest.mark.parametrize(
    "name", ["swiglu", "residual_norm", "normalised", "column_reductions", "qk_norm_rope"]
)
@pytest.mark.parametrize("way", ["fp16", "general"])
def test_fp16_and_the_general_path(device, name, way):
    dtype = torch.float16 if way == "fp16" else BF16
    with stretto.general_path() if way == "general" else contextlib.nullcontext():
        check_linear(CASES[name], arguments_for(CASES[name], (3, 50), 192, 72, dtype, device), dtype)


MLP_CASES = [
    "bias_gelu",
    "gelu_tanh",
    "swiglu",
    "three_products",
    "arithmetic",
    "periodic",
    "layer_norm",
    "qk_norm_rope",
]


@pytest.mark.parametrize("dtype", [BF16, torch.float32])
@pytest.mark.parametrize("name", MLP_CASES)
def test_mlp(device, dtype, name):
    check_mlp(CASES[name], arguments_for(CASES[name], (3, 48), 320, 72, dtype, device), dtype)


def everything(z, z2, tile, row, column, number):
    h = F.silu(z * row + column) * z2 + tile * number
    return h, (h * h).sum(-1) / 256, h.sum(0)


@pytest.mark.hopper
@pytest.mark.parametrize("tile", TILES)
def test_every_tile(tile):
    def activation(z, z2, tile, row, column, number):
        return everything(z, z2, tile, row, column, number)[0]

    with tuning(**TILES[tile]):
        check_linear(everything, arguments_for(everything, (2500,), 2056, 200, BF16, "cuda"), BF16)
        check_mlp(activation, arguments_for(activation, (2500,), 2056, 200, BF16, "cuda"), BF16)
        rope = CASES["qk_norm_rope"]
        check_linear(rope, arguments_for(rope, (5, 333), 1984, 200, BF16, "cuda"), BF16)


@pytest.mark.hopper
@pytest.mark.parametrize("tile", TILES)
def test_results_that_overwrite_operands_in_the_ring(tile):
    """Covers both element sizes, with enough tiles that both warp groups reuse each epilogue buffer often."""

    def mixed(z, narrow, wide):
        return (z + wide).to(BF16), z.float() * narrow, narrow

    x, w = (torch.randint(-2, 3, (rows, 64), device="cuda").to(BF16) for rows in (9001, 2056))
    narrow, wide = (
        torch.randint(-9, 9, (9001, 2056), device="cuda").to(dtype) for dtype in (BF16, torch.float32)
    )
    with tuning(**TILES[tile]):
        found = stretto.linear(x, w, mixed, narrow, wide)
    assert all(map(torch.equal, found, mixed(x @ w.T, narrow, wide)))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "sizes",
    [(0, 8, 8), (8, 0, 8), (8, 8, 0), (1, 1, 1), (3, 264, 40), (131, 257, 67), (64, 64, 64), (263, 1032, 8)],
    ids=str,
)
def test_sizes(device, dtype, sizes):
    m, n, k = sizes
    check_linear(everything, arguments_for(everything, (m,), n, k, dtype, device), dtype)


@pytest.mark.parametrize("lead", [(), (1,), (1, 1), (2, 3, 16)], ids=str)
def test_leading_dimensions(device, lead):
    epilogue = CASES["residual_norm"]
    check_linear(epilogue, arguments_for(epilogue, lead, 64, 32, BF16, device), BF16)


@pytest.mark.parametrize("head", [2, 16, 32, 80, 96, 128, 256])
def test_head_sizes(device, head):
    def epilogue(z, head_table, head_table2):
        return fn.rope(z * torch.rsqrt(fn.head_mean(z * z, head) + 1), head_table, head_table2)

    check_linear(epilogue, arguments_for(epilogue, (2, 70), 4 * head, 40, BF16, device, head), BF16)


def test_rope_tables_get_gradients(device):
    x, weights, cos, sin = arguments_for(CASES["rope"], (2, 32), 128, 40, BF16, device)
    check_linear(CASES["rope"], [x, weights, cos.requires_grad_(), sin.requires_grad_()], BF16)


LAYOUTS = {
    "transposed": lambda t: t.T.contiguous().T,
    "every_other": lambda t: t.repeat_interleave(2, -1)[..., ::2],
    "offset": lambda t: torch.cat([t.flatten()[:1], t.flatten()])[1:].view(t.shape),
    "padded": lambda t: F.pad(t, (0, 8))[..., :-8],
    "expanded": lambda t: t[:1].expand(t.shape),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("which", ["x", "weight", "operands"])
def test_strides_and_alignment(device, layout, which):
    x, weights, *operands = arguments_for(everything, (136,), 72, 40, BF16, device)

    def laid_out(tensor):
        return (
            tensor
            if tensor.dim() < 2 - (layout != "transposed")
            else LAYOUTS[layout](tensor.detach()).requires_grad_()
        )

    x = laid_out(x) if which == "x" else x
    weights = [laid_out(each) for each in weights] if which == "weight" else weights
    operands = [laid_out(each) for each in operands] if which == "operands" else operands
    check_linear(everything, [x, weights, *operands], BF16)


@pytest.mark.parametrize("count", [1, 2])
def test_no_epilogue(device, count):
    arguments = [
        randn(2, 70, 40, dtype=BF16, device=device),
        [weight(72, 40, BF16, device) for _ in range(count)],
    ]
    compare(stretto.linear, lambda x, weights: [x @ each.T for each in weights], arguments, BF16)


@pytest.mark.parametrize("trained", range(7))
def test_one_input_trains(device, trained):
    def activation(z, z2, tile, row, column):
        return F.silu(z * row + column) * z2 * tile

    x, weights, *operands = arguments_for(activation, (70,), 72, 40, BF16, device)
    w_out = weight(24, 72, BF16, device)
    for position, tensor in enumerate([x, *weights, *operands, w_out]):
        tensor.requires_grad_(position == trained)
    compare(
        lambda x, w, w_out, *operands: stretto.mlp(x, w, activation, w_out, *operands),
        lambda x, w, w_out, *operands: eager_linear(activation)(x, w, *operands) @ w_out.T,
        [x, weights, w_out, *operands],
        BF16,
    )


def test_unused_results_and_a_broadcast_gradient(device):
    arguments = arguments_for(CASES["residual_norm"], (70,), 72, 40, BF16, device)
    compare(
        lambda x, w, *operands: stretto.linear(x, w, CASES["residual_norm"], *operands)[1].sum(0),
        lambda *given: eager_linear(CASES["residual_norm"])(*given)[1].sum(0),
        arguments,
        BF16,
    )


CORNERS = {
    "relu": F.relu,
    "leaky_relu": F.leaky_relu,
    "abs": torch.abs,
    "clamp": lambda z: z.clamp(-1, 1),
    "clamp to a tensor": lambda z: z.clamp(min=z * z),
    "maximum": lambda z: torch.maximum(z, z * z),
    "minimum": lambda z: torch.min(z, -z),
    "amax": lambda z: z.amax(-1),
    "amin": lambda z: (z * 0.3 + 0.1).amin(0),
    "max": lambda z: z.max(),
    "pow": lambda z: z**0 + z.abs() ** 1.5,
}


@pytest.mark.parametrize("name", CORNERS)
def test_gradients_at_corners_and_ties(device, name):
    """Small integers are exact in bf16, so the product hits each corner exactly."""
    x = torch.randint(-1, 2, (40, 8)).to(device, BF16).requires_grad_()
    w = torch.randint(-1, 2, (48, 8)).to(device, BF16).requires_grad_()
    check_linear(CORNERS[name], [x, [w]], BF16)


def test_infinities_and_nan_follow_pytorch(device):
    def epilogue(z, tile):
        h = z + tile
        return (
            h.softmax(-1),
            h.logsumexp(-1),
            h.amax(-1),
            h.relu(),
            h.clamp(-1, 1),
            torch.sigmoid(h),
            h.tanh(),
        )

    x, w, tile = arguments_for(epilogue, (4,), 16, 8, BF16, device)
    tile = tile.detach()
    tile[0, :9], tile[1], tile[2, 5], tile[3, 2] = -torch.inf, -torch.inf, torch.nan, 1e30
    for ours, exact in zip(
        stretto.linear(x, w, epilogue, tile), epilogue(x.double() @ w[0].double().T, tile), strict=True
    ):
        torch.testing.assert_close(ours.double(), exact, rtol=1e-2, atol=1e-3, equal_nan=True)


def scaled_by_a_constant(z):
    with torch.no_grad():
        scale = z.abs().amax(-1, keepdim=True)
    return z / scale


def quantisation_scales(z):
    scale = fn.head_amax(z.abs() / 448, 8)
    return z, z / scale, scale


@pytest.mark.parametrize(
    "epilogue", [scaled_by_a_constant, quantisation_scales, lambda z: (z, fn.head_amax(z * z, 8))]
)
def test_extremes_that_are_used_again(device, epilogue):
    """The first column of each head is by far its largest, so rounding cannot change which one wins."""
    x, w = torch.rand(40, 8) + 1, torch.rand(48, 8) + 1
    w[::8] *= 4
    check_linear(epilogue, [x.to(device, BF16).requires_grad_(), [w.to(device, BF16).requires_grad_()]], BF16)


@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_a_value_minus_its_own_minimum_is_zero(device, dtype):
    def epilogue(z, column):
        return (z * column - (z * column).amin(-1, keepdim=True)).amin(-1)

    x, w, column = arguments_for(epilogue, (200,), 72, 40, dtype, device)
    assert (stretto.linear(x, w, epilogue, column) == 0).all()


def test_a_narrowed_result_is_not_reused_for_the_gradient(device):
    def epilogue(z):
        p = (z.float() * 3).sigmoid()
        return p, (1 - p).log().mean(-1)

    x, w = arguments_for(epilogue, (70,), 72, 40, BF16, device)
    wide, narrow = (
        torch.autograd.grad(stretto.linear(x, w, epilogue, out_dtype=(dtype, None))[1].sum(), x)[0]
        for dtype in (None, BF16)
    )
    assert (narrow - wide).norm() < 0.01 * wide.norm()


def test_gather_checks_its_index(device):
    x, w, index = arguments_for(CASES["cross_entropy"], (70,), 72, 40, torch.float32, device)
    index[3] = -2
    wrapped = stretto.linear(x, w, lambda z, index: z.take_along_dim(index, -1), index)
    torch.testing.assert_close(wrapped, (x @ w[0].T).gather(-1, index % 72))
    with pytest.raises(IndexError, match=r"holds -2, but must be in \[0, 72\)"):
        assert stretto.linear(x, w, CASES["cross_entropy"], index)[3].isnan()
        stretto.check()


def test_custom_operation(device):
    angle = fn.custom("atan2f(x, y)", ["y / (x * x + y * y)", "-x / (x * x + y * y)"], cpu=lambda x, y: x / y)
    on_cpu = device == "cpu"
    compare(
        lambda x, w, tile: stretto.linear(x, w, lambda z, tile: angle(z, tile * tile + 1), tile),
        lambda x, w, tile: (torch.div if on_cpu else torch.atan2)(x @ w[0].T, tile * tile + 1),
        arguments_for(lambda z, tile: None, (70,), 72, 40, BF16, device),
        BF16,
    )


@pytest.mark.parametrize(
    "name", ["bias_gelu", "residual_norm", "softmax", "rms_norm", "layer_norm", "logs", "powers"]
)
def test_autocast(device, name):
    arguments = arguments_for(CASES[name], (70,), 72, 40, torch.float32, device)
    found, eager = check_linear(CASES[name], arguments, BF16, around=lambda: torch.autocast(device, BF16))
    assert found[0].dtype == eager[0].dtype
    assert found[-1].dtype == torch.float32


@pytest.mark.parametrize("dtype", [BF16, torch.float32])
@pytest.mark.parametrize("residual", ["in the epilogue", "outside"])
def test_a_residual_connection_overwrites_neither_its_input_nor_the_upstream_gradient(
    device, dtype, residual
):
    """Autograd hands both branches the very same gradient. `compare` checks that nothing has changed."""

    def ours(x, w_in, w_out):
        if residual == "outside":
            return x + stretto.mlp(x, w_in, F.silu, w_out)
        return stretto.linear(stretto.linear(x, w_in, F.silu), w_out, lambda z, skipped: z + skipped, x)

    x = randn(70, 72, dtype=dtype, device=device)
    weights = weight(136, 72, dtype, device), weight(72, 136, dtype, device)
    compare(ours, lambda x, w_in, w_out: x + F.silu(x @ w_in.T) @ w_out.T, [x, *weights], dtype)


def test_results_repeat_bit_for_bit(device):
    x, weights, *operands = arguments_for(everything, (700,), 1032, 72, BF16, device)

    def once():
        results = stretto.linear(x, weights, everything, *operands)
        return [*results, *torch.autograd.grad(results, [x, *weights, *operands], results)]

    assert all(map(torch.equal, once(), once()))


def test_an_mlps_last_backward_pass_reuses_its_products(device):
    x, w_gate, w_up, w_down = inputs = [
        (torch.randn(shape, device=device) / 8).bfloat16().requires_grad_()
        for shape in ((700, 128), (512, 128), (512, 128), (128, 512))
    ]
    products = []

    def keep(tensor):
        if tensor.shape == (700, 512):
            products.append((tensor, tensor.clone()))
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        y = stretto.mlp(x, (w_gate, w_up), lambda gate, up: gate.tanh() * up.sin(), w_down)
    upstream = torch.randn_like(y)
    first = torch.autograd.grad(y, inputs, upstream, retain_graph=True)
    assert len(products) == 2 and all(torch.equal(*pair) for pair in products)
    torch.testing.assert_close(torch.autograd.grad(y, inputs, upstream), first, rtol=0, atol=0)
    assert not any(torch.equal(*pair) for pair in products)

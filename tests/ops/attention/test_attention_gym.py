"""The masks and score functions of the attention-gym package, against PyTorch's FlexAttention."""

import importlib

import pytest
import torch
from torch.nn.attention import flex_attention as torch_flex

import stretto
from stretto import flex_attention as our_flex
from tests.support.attention_cases import assert_close, operands

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")
pytest.importorskip("attn_gym")
LENGTH, HEADS = 256, 2


def gym(path):
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(f"attn_gym.{module}"), name)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def below(end, *shape):
    return torch.randint(end, shape, dtype=torch.int32)


def trained(*shape):
    return (torch.randn(shape) / 2).requires_grad_()


def causal():
    return gym("masks.causal.causal_mask")


def tiles():
    return torch.rand(1, HEADS, 8, 8).topk(3).indices.int()


# Each function that makes a mod, with its arguments.
MASKS = {
    "batchify.batchify_mask_mod": lambda: (causal(), 100),
    "block_diffusion.generate_block_diffusion_mask": lambda: (128, 16),
    "causal.causal_mask": None,
    "dilated_sliding_window.generate_dilated_sliding_window": lambda: (40, 3),
    "document_mask.generate_doc_mask_mod": lambda: (causal(), ints([0, 50, 190, 256])),
    "document_mask.generate_packed_causal_doc_mask_mod": lambda: (ints([0, 50, 190, 256]),),
    "flamingo.generate_vision_cross_attention_mask_mod": lambda: (ints([[0, 90], [30, 256]]), 128),
    "global_sliding_window.generate_global_sliding_window": lambda: (10, torch.rand(LENGTH) < 0.02),
    "jetspec.generate_jetspec_tree_causal_mask_mod": lambda: (20, torch.rand(LENGTH, LENGTH) < 0.3),
    "jetspec.generate_jetspec_training_mask_mod": lambda: (50, 16),
    "natten.generate_natten": lambda: (16, 16, 5, 5),
    "natten.generate_tiled_natten": lambda: (16, 16, 5, 5, 4, 4),
    "natten.generate_morton_natten": lambda: (16, 16, 5, 5),
    "prefix_lm.generate_prefix_lm_mask": lambda: (70,),
    "shared_prefix.generate_shared_prefix_mask_mod": lambda: (ints([0, 50, 190, 256]), ints([0, 0, 0])),
    "sliding_window.generate_sliding_window": lambda: (40,),
    "sta.generate_sta_mask_mod_2d": lambda: ((12, 16), (8, 12), (4, 4), 50),
    "sta.generate_sta_mask_mod_3d": lambda: ((4, 6, 8), (2, 4, 6), (2, 2, 2), 50),
    "svg.generate_spatial_head_mask_mod": lambda: (16, 4, 60, 1, True, 32),
    "svg.generate_temporal_head_mask_mod": lambda: (16, 4, 60, 1),
    "vsa.generate_vsa_mask_mod": lambda: (tiles(), 32, below(16, 8) + 17),
    "vsa.generate_vsa_padding_mask_mod": lambda: (below(16, 8) + 17, 32),
}
SCORES = {
    "activation.generate_activation_score_mod": lambda: (),
    "alibi.generate_alibi_bias": lambda: (HEADS,),
    "graphormer.generate_graphormer_spatial_bias": lambda: (trained(HEADS, 6), below(6, 1, LENGTH, LENGTH)),
    "graphormer.generate_graphormer_edge_bias": lambda: (
        trained(HEADS, 3, 5),
        below(5, 1, LENGTH, LENGTH, 3),
        below(4, 1, LENGTH, LENGTH),
    ),
    "latent_attention.generate_mla_rope_score_mod": lambda: (
        trained(1, HEADS, LENGTH, 16).detach(),
        trained(1, 1, LENGTH, 16).detach(),
        HEADS,
    ),
    "sandwich.generate_sandwich_bias": lambda: (HEADS, LENGTH, 16, torch.get_default_device()),
    "softcapping.generate_tanh_softcap": lambda: (2,),
}
QUICK = (
    "natten.generate_morton_natten",
    "vsa.generate_vsa_mask_mod",
    "graphormer.generate_graphormer_edge_bias",
)


def cases(names):
    return [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in names]


def compare(device, ours, theirs, parameters=()):
    """`ours` and `theirs` are the options for each."""
    torch.compiler.reset()
    tensors = operands(device, torch.bfloat16, 1, HEADS, HEADS, LENGTH, size=16)
    out = our_flex.flex_attention(*tensors, **ours)
    exact = torch_flex.flex_attention(*[each.float() for each in tensors], **theirs)
    upstream = torch.randn_like(out)
    found, wanted = (
        (each, *torch.autograd.grad(each, [*tensors, *parameters], upstream.to(each.dtype)))
        for each in (out, exact)
    )
    for position, pair in enumerate(zip(found, wanted, strict=True)):
        assert_close(
            f"result {position}", pair[0], pair[1].double(), torch.bfloat16, 2 if position < 4 else 4
        )


@pytest.mark.parametrize("name", cases(MASKS))
def test_a_mask(device, flex_trains_on_the_cpu, name):
    with torch.device(device):
        mod = gym(f"masks.{name}") if MASKS[name] is None else gym(f"masks.{name}")(*MASKS[name]())
    masks = [flex.create_block_mask(mod, 1, HEADS, LENGTH, LENGTH, device) for flex in (our_flex, torch_flex)]
    assert torch.equal(masks[0].kv_indices, masks[1].kv_indices)
    compare(device, *[{"block_mask": each} for each in masks])


@pytest.mark.parametrize("name", cases(SCORES))
def test_a_score_function(device, flex_trains_on_the_cpu, name):
    with torch.device(device):
        arguments = SCORES[name]()
    options = {"score_mod": gym(f"mods.{name}")(*arguments)}
    compare(device, options, options, [each for each in arguments if getattr(each, "requires_grad", False)])


@pytest.mark.parametrize("name", cases(["create_vsa_block_mask", "create_vsa_flash_block_mask", "causal"]))
def test_a_block_mask_that_is_listed_by_hand(device, flex_trains_on_the_cpu, name):
    with torch.device(device):
        chosen, sizes = tiles(), below(2, 8) * 9 + 23
    if name == "causal":
        mask, meant = (
            gym("masks.causal.create_causal_block_mask_fast")(1, 1, LENGTH, LENGTH, device),
            causal(),
        )
    else:
        options = {"kv_block_size": 16} if "flash" in name else {}
        mask = gym(f"masks.vsa.{name}")(chosen, 32, 8, variable_block_sizes=sizes, **options)
        meant = gym("masks.vsa.generate_vsa_mask_mod")(chosen, 32, sizes)
    # Uncompiled FlexAttention ignores a mask's lists, so it gets a function that means the same.
    compare(
        device,
        {"block_mask": mask},
        {"block_mask": torch_flex.create_block_mask(meant, 1, HEADS, LENGTH, LENGTH, device)},
    )


@pytest.mark.slow
def test_the_soft_cap_with_an_operator_of_its_own_is_refused():
    mod = gym("mods.softcapping.generate_tanh_softcap")(2, approx=True)
    with pytest.raises(stretto.EpilogueError, match="`approx::tanh` cannot run in a mod"):
        stretto.attention(*operands("cpu", torch.float32, kv_heads=4, queries=4), mod)

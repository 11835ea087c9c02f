"""For each operation that an epilogue cannot run, what to do instead."""

from stretto._tracing.errors import EpilogueError, unsupported

_ANY_OTHER = "Use the operations of docs/epilogues.md or stretto.fn.custom, or apply it to the call's result."

_NAMES_BY_WAY_OUT = {
    "Return the parts and join the call's results. For RoPE use stretto.fn.rope or stretto.fn.rotate_half.": (
        "cat concat concatenate stack hstack"
    ),
    "Apply it to the call's result, where it makes a view and costs nothing.": (
        "transpose permute movedim swapaxes t T mT unbind select"
    ),
    "Values broadcast by themselves, and stretto.fn.repeat_heads repeats one that is a head wide.": (
        "expand expand_as broadcast_to repeat tile"
    ),
    "Use stretto.mlp for a second product, or make another call on this one's result.": (
        "@ matmul mm bmm addmm linear einsum"
    ),
    "Apply it to the call's result. For the extreme's value alone, use `amax` or `amin`.": (
        "argmax argmin topk sort argsort kthvalue median"
    ),
    "A tile sees only some of a row's columns, so apply it to the call's result.": (
        "cumsum cumprod cummax cummin logcumsumexp flip roll pad"
    ),
    "Values exist only inside the kernel. Use PyTorch's functions, or read the call's result.": (
        "float int item tolist numpy __array__"
    ),
    "Draw the numbers before the call and pass them as an operand. `F.dropout` does run in an epilogue.": (
        "rand_like randn_like randint_like bernoulli bernoulli_ normal_ uniform_ multinomial"
    ),
    "Compare stretto.fn.row_index with stretto.fn.column_index, and use torch.where.": "tril triu",
    "Use `zeros_like`, `ones_like`, `full_like` or a Python number.": (
        "new_zeros new_ones new_full new_empty new_tensor empty_like"
    ),
    "Use stretto.linear_cross_entropy, or `logsumexp` and `gather`.": "cross_entropy nll_loss",
    "Use `gather` for one column of each row, or torch.where with stretto.fn.column_index.": (
        "index_select masked_select scatter scatter_ scatter_add index_add"
    ),
    "Write `x != x` for NaN and `x.abs() == math.inf` for infinity, and replace them with torch.where.": (
        "isnan isinf isfinite nan_to_num"
    ),
    "Count with `sum`, and compare the count.": "any all count_nonzero",
    "Write it with `clamp`.": "hardtanh relu6 hardsigmoid hardswish",
    "Call `std` or `var`, and `mean`.": "std_mean var_mean",
    "View the value as [..., groups, width] and use `layer_norm`.": "group_norm",
    "Cast the call's result instead, or pass `out_dtype`.": "double",
}
_WAYS_OUT = {name: way_out for way_out, names in _NAMES_BY_WAY_OUT.items() for name in names.split()}


def unknown(name: str) -> EpilogueError:
    return unsupported(f"`{name}` cannot run in an epilogue.", _WAYS_OUT.get(name, _ANY_OTHER))

"""Each PyTorch operator has named arguments, says what it mutates, and gives true fake outputs."""

import traceback

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import stretto
from stretto import _native, recurrent
from stretto._core import runtime
from stretto._ops.layer.norm import rms_norm
from stretto._ops.layer.padding import repad, rows_from, unpad
from stretto.optim._matrices import Step, Weight
from tests.support.recurrent_cases import mamba3_inputs
from tests.support.workloads import WORKLOADS

NAMES = [
    "linear",
    "mlp_fp8",
    "before_attention",
    "after_attention",
    "attention_packed",
    "attention_mods",
    "paged",
    "recurrences",
    "recurrences_chunked",
    "recurrences_rotating_step",
    "loss",
    "token_logprobs",
    "distillation",
    "moe",
    "moe_over_ranks",
    "muon",
    "rational_polar",
    "gemv",
    "quantize_mxfp8",
]


class Recorder(TorchDispatchMode):
    """Keeps a copy of the arguments of the first call of each of Stretto's operators."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "stretto" and operator not in self.calls:
            self.calls[operator] = tree_map_only(torch.Tensor, lambda each: each.detach().clone(), args)
        return operator(*args, **(kwargs or {}))


def parts_of_a_step():
    step, weight = Step({}, 0.1), Weight(*torch.randn(3, 8, 16))
    update, direction = torch.zeros(2, 8, 16)
    step.advance_momentum(weight, update)
    step.orthogonalise([update], [direction])
    step.descend(weight.parameter, direction, 8, 0)


def last_key_of_mamba3():
    tensors = mamba3_inputs("cpu", torch.float32, batch=1, tokens=3)
    recurrent.mamba3_siso_combined(**tensors, return_final_states=True)[3].sum().backward()


def final_norm():
    x, gain = torch.randn(5, 8, requires_grad=True), torch.randn(8, requires_grad=True)
    rms_norm(x, gain, 1e-6).sum().backward()


def without_padding():
    rows = rows_from(torch.arange(5) % 2 == 0, torch.device("cpu"))
    repad(unpad(torch.randn(5, 8, requires_grad=True), rows), rows).sum().backward()


def test_schemas_and_fake_outputs_are_true():
    steps = [WORKLOADS[name]("cpu", 17).step for name in NAMES]
    with Recorder() as recorder:
        for step in (*steps, parts_of_a_step, last_key_of_mamba3, final_norm, without_padding):
            step()
    for operator, arguments in recorder.calls.items():
        # A call among ranks cannot be repeated alone.
        named = dict(zip([each.name for each in operator._schema.arguments], arguments, strict=True))
        if named.get("peer_memory"):
            arguments = tuple({**named, "peer_memory": [], "phase": "all", **of_one_rank(named)}.values())
        torch.library.opcheck(operator, arguments, test_utils=("test_schema", "test_faketensor"))
    assert len(recorder.calls) == 45


def of_one_rank(named):
    return {"records": named["records"][:1], "expert_ids": named["expert_ids"] % len(named["w2"])}


def test_an_operator_names_what_it_mutates():
    def mutated(operator):
        return [each.name for each in operator.default._schema.arguments if each.is_write]

    assert mutated(torch.ops.stretto.muon_step) == ["parameters", "buffers"]
    assert mutated(torch.ops.stretto.moe_into) == ["y", "gate_up", "stack_memory", "stack_state", "records"]
    assert mutated(torch.ops.stretto.cross_entropy) == []


def norm_by_operator(x, gain):
    return torch.ops.stretto.rms_norm(x, gain, 1e-6, 0.0)[0]


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_an_operator_refuses_a_backward_pass(device, backend):
    x, gain = torch.randn(5, 8, device=device, requires_grad=True), torch.randn(8, device=device)
    norm = norm_by_operator if backend is None else torch.compile(norm_by_operator, backend=backend)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        (norm(x, gain) + x).sum().backward()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_an_operator_bumps_the_versions_of_what_it_mutates(device, mode):
    with Recorder() as recorder:
        WORKLOADS["muon"](device, 17).step()
    operator = torch.ops.stretto.muon_step.default
    arguments = recorder.calls[operator]
    tensors = [
        (each, field.is_write)
        for field, value in zip(operator._schema.arguments, arguments, strict=True)
        for each in tree_leaves(value)
        if isinstance(each, torch.Tensor)
    ]
    expected = [each._version + is_mutated for each, is_mutated in tensors]
    with mode():
        operator(*arguments)
    assert [each._version for each, _ in tensors] == expected
    assert {is_mutated for _, is_mutated in tensors} == {True, False}


def test_only_a_plain_call_without_gradients_skips_the_kernels_of_custom_op(device, monkeypatch):
    x, gain = torch.randn(5, 8, device=device, requires_grad=True), torch.randn(8, device=device)
    launch, in_full = runtime.launch, []

    def noted(*arguments):
        in_full.append(any(each.filename.endswith("custom_ops.py") for each in traceback.extract_stack()))
        launch(*arguments)

    monkeypatch.setattr(runtime, "launch", noted)
    wanted = norm_by_operator(x, gain).detach()
    with torch.no_grad():
        plain = norm_by_operator(x, gain)
        with Recorder() as recorder:
            norm_by_operator(x, gain)
        # This view has the same memory as `x`, and only a flag that the dispatcher resolves negates it.
        negated = norm_by_operator(torch._neg_view(x), gain)
    assert in_full == [True, False, True, True] and len(recorder.calls) == 1
    assert torch.equal(plain, wanted) and not plain.requires_grad and torch.equal(negated, -wanted)


def test_dynamo_does_not_trace_into_an_operator_that_a_skipped_frame_calls():
    x, gain, counter = torch.randn(5, 8), torch.randn(8), CompileCounterWithBackend("eager")
    skipped = torch.compiler.disable(norm_by_operator, recursive=False)
    with torch.no_grad():
        found = torch.compile(lambda: skipped(x, gain), backend=counter)()
    assert counter.frame_count == 0 and torch.equal(found, norm_by_operator(x, gain))


@pytest.mark.parametrize(
    "name", ["linear", "before_attention", "after_attention", "loss", "token_logprobs", "moe"]
)
def test_one_graph_serves_every_token_count(name):
    torch.compiler.reset()
    counter, function = CompileCounterWithBackend("aot_eager"), WORKLOADS[name]("cpu", 17).ours
    compiled = torch.compile(function, backend=counter, fullgraph=True)
    for tokens in (17, 23, 31, 45):
        workload = WORKLOADS[name]("cpu", tokens)
        workload.ours = compiled
        workload.assert_right()
    assert counter.frame_count == 2, "the first graph is for one count, and the second for all"


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"epsilon": 1e-6}, TypeError, "no argument 'epsilon'"),
        ({"gain": None}, TypeError, "`gain` must be a tensor, but is NoneType"),
        ({"gain": torch.ones(1, 8)}, ValueError, r"`gain` has shape \[1, 8\], but must have 1 dimension"),
        ({"gain": torch.ones(8).double()}, TypeError, "`gain` is torch.float64"),
        ({"gain": torch.ones(8, device="meta")}, ValueError, "`gain` is on meta and the input on cpu"),
        ({"eps": None}, ValueError, "`eps` is None, but must be a number"),
    ],
)
def test_fields_are_bound_by_name_and_type(change, error, message):
    with pytest.raises(error, match=message):
        _native.output_specs("rms_norm", {"x": torch.ones(4, 8), "gain": torch.ones(8), **change})


def test_an_integer_is_not_rounded():
    x, labels = torch.ones(2, 8), torch.tensor([0, 1])
    with pytest.raises(ValueError, match=r"`ignore_index` is 0\.5, but must be an integer"):
        stretto.linear_cross_entropy(x, x, labels, ignore_index=0.5)

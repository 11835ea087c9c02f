"""The attention kernels' loops as the solver sees them. C++ gives the dependences, and this file the costs.

The durations follow from an SM's peak rates, and the latencies are estimates. None has been measured.
"""

import dataclasses
from collections.abc import Mapping

from stretto import _native
from stretto._schedule.kernels import Kernel
from stretto._schedule.loop import Buffer, Edge, Loop, Operation, Role

_ROWS = 64  # Of one warp group.
_THREADS = 128
_RATES = {"tensor": 4096, "special": 16, "arithmetic": 128, "shared": 128}  # FLOPs, results or bytes a cycle.
_PRODUCT_LATENCY = 64
_READ_LATENCY = 64  # Of shared memory or of a shuffle.
_TMA_LATENCY = 640
# For each score, the instructions that a class of cost adds, and how many of them are special functions.
_EXTRA = {"none": (0, 0), "light": (4, 1), "heavy": (16, 1)}
# What the tiles may take of a thread's registers, by the number of groups. The rest is for addresses.
_REGISTERS = {2: 208, 3: 136}
_CAUTION_REGISTERS = 16
_WRITING_REGISTERS = 32  # With wide heads, for the sum to which a piece of dQ is added.


@dataclasses.dataclass(frozen=True)
class _Costs:
    work: Mapping[str, Mapping[str, float]]  # By operation and unit.
    registers: Mapping[str, int]  # By buffer.
    resident: int  # The registers of operands that no operation changes.
    edges: list[Edge]


def _product(columns: int, depth: int, held_depth: int) -> dict[str, float]:
    """The left operand has `held_depth` of its columns in registers."""
    return {
        "tensor": 2 * _ROWS * columns * depth,
        "shared": 2 * (columns * depth + _ROWS * (depth - held_depth)),
    }


def _registers(columns: int, element_bytes: int) -> int:
    return _ROWS * columns * element_bytes // (4 * _THREADS)


def _refill(release: str, use: str, stages: int) -> Edge:
    return Edge(release, use, _TMA_LATENCY, stages, joins_groups=True)


def _forward(kernel: Kernel) -> _Costs:
    sizes, (instructions, special) = kernel.sizes, _EXTRA[kernel.cost]
    head, value, keys = sizes["head_size"], sizes["value_size"], sizes["block_keys"]
    held, scores = head * sizes["holds_query"], _ROWS * keys
    half = {"special": scores / 2, "arithmetic": 3 * scores / 2}
    work: dict[str, Mapping[str, float]] = {
        "scores": _product(keys, head, held),
        "maxima": {"arithmetic": (1 + instructions) * scores + 32 * _THREADS, "special": special * scores},
        "low_exponentials": half,
        "high_exponentials": half,
        "round": {"arithmetic": scores / 2},
        "rescale": {"arithmetic": _ROWS * value},
        "output": _product(value, keys, keys),
    }
    registers = {
        "scores": _registers(keys, 4),
        "probabilities": _registers(keys, 2),
        "output": _registers(value, 4),
    }
    edges = [
        _refill("release_keys", "open_keys", sizes["key_stages"]),
        _refill("release_values", "output", sizes["value_stages"]),
    ]
    return _Costs(work, registers, _registers(held, 2), edges)


def _backward(kernel: Kernel) -> _Costs:
    sizes, (instructions, special) = kernel.sizes, _EXTRA[kernel.cost]
    head, value, queries = sizes["head_size"], sizes["value_size"], sizes["block_queries"]
    scores, piece = _ROWS * queries, _product(_ROWS, sizes["block_keys"], 0)
    work: dict[str, Mapping[str, float]] = {
        "scores": _product(queries, head, 0),
        "grad_probabilities": _product(queries, value, sizes["held_columns"]),
        "probabilities": {"special": (1 + special) * scores, "arithmetic": (2 + instructions) * scores},
        "publish_weights": {"shared": 4 * scores},
        "take_weights": {"shared": 4 * scores},
        "grad_scores": {"arithmetic": 3 * scores},
        "publish_grad_scores": {"shared": 2 * scores},
        "grad_value": _product(value, queries, queries),
        "grad_key": _product(head, queries, queries),
        "piece": piece,
        "second_piece": piece,
        "write_piece": {"shared": 4 * _ROWS * _ROWS},
        "write_second_piece": {"shared": 4 * _ROWS * _ROWS},
    }
    registers = {
        **dict.fromkeys(["scores", "grad_probabilities"], _registers(queries, 4)),
        **dict.fromkeys(["probabilities", "grad_scores"], _registers(queries, 2)),
        **dict.fromkeys(["piece", "second_piece"], _registers(_ROWS, 4)),
        "grad_value": _registers(value, 4),
        "grad_key": _registers(head, 4),
    }
    edges = [
        _refill("release_query", "open_query", sizes["query_stages"]),
        _refill("release_grad_out", "open_grad_out", sizes["gradient_stages"]),
        # One thread loads Q and dO in alternation.
        _refill("release_query", "open_grad_out", sizes["query_stages"]),
        _refill("release_grad_out", "open_query", sizes["gradient_stages"] + 1),
        Edge("publish_grad_scores", "open_grad_scores", _READ_LATENCY, joins_groups=True),
        Edge("release_grad_scores", "publish_grad_scores", 0, 2, joins_groups=True),
        Edge("publish_weights", "take_weights", _READ_LATENCY, joins_groups=True),
        Edge("take_weights", "publish_weights", 0, 1, joins_groups=True),
        # The assembler finds room only if P and dS have the registers of S and dP. Otherwise it serializes.
        Edge("grad_value", "scores", 0, 1),
        Edge("grad_key", "grad_probabilities", 0, 1),
        # A group's buffer for dQ must be emptied between two pieces.
        Edge("write_piece", "open_sum", _TMA_LATENCY, 1),
        Edge("write_piece", "open_second_sum", _TMA_LATENCY),
        Edge("write_second_piece", "open_sum", _TMA_LATENCY, 1),
    ]
    return _Costs(work, registers, _registers(sizes["held_columns"], 2), edges)


def roles_of(kernel: Kernel) -> list[str]:
    """One for each table. If there are two, their names begin those of the solver's operations."""
    return ["group"] if len(kernel.loops) == 1 else ["values", "keys"]


def prefix_of(role: str) -> str:
    return "" if role == "group" else f"{role}."


def _operations(described: _native.ScheduledLoop, role: str, costs: _Costs) -> list[Operation]:
    prefix, operations = prefix_of(role), []
    for each in described.operations:
        if each.occurs == "only_last":
            continue
        work, is_product = costs.work.get(each.name, {}), each.kind == "product"
        units = {unit: -(-int(amount) // _RATES[unit]) for unit, amount in work.items() if amount}
        waits_for_read = each.name in ("maxima", "load_statistics")
        operations.append(
            Operation(
                prefix + each.name,
                (role,),
                units,
                latency=_PRODUCT_LATENCY if is_product else _READ_LATENCY * waits_for_read,
                is_async=is_product,
                reads=frozenset(prefix + name for name in each.reads),
                writes=frozenset(prefix + name for name in each.writes),
                max_stage=each.max_stage,
                registers=_WRITING_REGISTERS * each.name.startswith("write_") * (role != "group"),
            )
        )
    return operations


def loop_of(
    kernel: Kernel, groups: int | None = None, registers: int | None = None, is_cautious: bool = False
) -> Loop:
    """The steady state of a kernel's loop. `groups` and `registers` replace the kernel's own.

    The assembler may fail to pack what fits by count. `is_cautious` leaves it more room.
    """
    costs = _forward(kernel) if kernel.direction == "forward" else _backward(kernel)
    names, all_groups = roles_of(kernel), groups or kernel.sizes["groups"]
    has_both_sums = kernel.direction == "backward" and len(names) == 1
    # Without extra work, P is rounded with dS. At head size 64 it would not fit the budget otherwise, and no
    # order can change that.
    rounds_late = has_both_sums and (kernel.cost == "none" or kernel.heads == "64")
    limit = (registers or _REGISTERS.get(all_groups, _REGISTERS[2])) - costs.resident
    if is_cautious and has_both_sums:
        costs.edges.extend([Edge("grad_key", "scores", 0, 1), Edge("grad_value", "grad_probabilities", 0, 1)])
    elif is_cautious:
        limit -= _CAUTION_REGISTERS
    operations, buffers = [], {}
    for role, described in zip(names, kernel.loops, strict=True):
        operations += _operations(described, role, costs)
        for name, (copies, is_local) in described.buffers.items():
            filler = "grad_scores" if name == "probabilities" and rounds_late else None
            # The role that computes dS only declares P, which it never sees.
            size = 0 if (role, name) == ("keys", "probabilities") else costs.registers.get(name, 0)
            buffers[prefix_of(role) + name] = Buffer(size, copies, is_local, filler)
    known = {each.name for each in operations}
    edges = [
        dataclasses.replace(edge, source=source, target=target)
        for edge in costs.edges
        for sender in names
        for receiver in (names if edge.joins_groups else [sender])
        if (source := prefix_of(sender) + edge.source) in known
        and (target := prefix_of(receiver) + edge.target) in known
    ]
    roles = tuple(Role(name, all_groups // len(names), limit) for name in names)
    return Loop(str(kernel), roles, dict.fromkeys(_RATES, 1), tuple(operations), buffers, tuple(edges))

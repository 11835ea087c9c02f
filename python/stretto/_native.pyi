from collections.abc import Callable
from typing import Any

import torch

CPU: int
META: int
HOPPER: int
GROUP_ROWS: int
MAX_EXPERTS: int
MAX_RANKS: int
MAX_SIZE: int
MAX_POSITIONS: int
MAX_ROUTED_ROWS: int
MAX_POLAR_STEPS: int
SCHEDULE_NAMES: list[str]
PAGE_TOKENS: int

class Field:
    """An argument or an output of an operation. `type` is as in a PyTorch schema."""

    name: str
    type: str
    default: Any
    is_output: bool
    may_be_quantized: bool
    is_program: bool

class Tuning:
    tile_width: int
    ping_pong: int
    cluster: int
    stages: int
    subtile_width: int
    raster_group: int

class Settings:
    force_general_path: bool
    tuning: Tuning
    tunes: bool
    attention_schedule: str
    observer: Callable[[GemmRun], None] | None

class GemmRun:
    """Valid only during the observer's call."""

    program: str
    rows: int
    columns: int
    k: int
    transposed_weights: bool
    def repeat(self, tuning: Tuning, /) -> None: ...

class KernelReport:
    kind: str
    name: str
    configuration: str
    source: str
    fallback_reason: str

class ScheduledOperation:
    """An operation of kernels/attention/loops.hpp."""

    name: str
    kind: str
    occurs: str
    reads: list[str]
    writes: list[str]
    max_stage: int

class ScheduledAction:
    """An Action of kernels/sm90/schedule.hpp."""

    verb: str
    operation: str
    stage: int
    age: int
    pending: int

class ScheduledLoop:
    operations: list[ScheduledOperation]
    buffers: dict[str, tuple[int, bool]]  # The copies of each, and whether it is local.
    def check(self, table: tuple[str, str, str], /) -> None:
        """Raises ValueError unless the table computes what the loop means."""

    def steady(self, table: tuple[str, str, str], /) -> list[ScheduledAction]: ...
    def passes(
        self, table: tuple[str, str, str], iterations: int, seams: int, /
    ) -> list[tuple[int, list[ScheduledAction]]]:
        """See `for_each_pass` in C++. The table is not checked."""

class ScheduledKernel:
    sizes: dict[str, int]
    loops: list[ScheduledLoop]
    def __init__(self, is_backward: bool, head_size: int, value_size: int, cost: int, /) -> None: ...
    def tables(self, name: str, /) -> list[tuple[str, str, str]]: ...

class EngineSettings:
    """This and the next classes are the structs of include/stretto/serve.hpp."""

    vocabulary: int
    max_length: int
    pages: int
    step_tokens: int
    step_requests: int
    speculate: int
    small_step_tokens: int
    pads_small_steps: bool
    has_states: bool
    runs_ahead: bool

class Distribution:
    temperature: float
    top_k: int
    top_p: float
    min_p: float

class Request:
    prompt: list[int]
    max_tokens: int
    distribution: Distribution
    seed: int
    sample: int
    stop_token_ids: list[int]
    logit_bias: dict[int, float]
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    top_logprobs: int
    scores_prompt: bool
    adapter: int
    cache_key: str
    def __init__(self, other: Request = ..., /) -> None: ...
    def constrain(self, allowed: Callable[[int, int | None], bytes], /) -> None:
        """`allowed` takes the count of generated tokens and the last one, and returns Draw::allowed."""

    def check(self, settings: EngineSettings, /) -> int:
        """Returns how many pages it needs by its end."""

class Decoding:
    """The class of src/backend/decoding.hpp."""

    def __init__(self, settled: list[tuple[int, int]], /) -> None: ...

def are_int32(values: list[Any], /) -> bool: ...
def exchange_decoding(step: Decoding | None, /) -> Decoding | None:
    """Sets it for this thread's calls, and returns the one before."""

class Engine:
    def __init__(self, settings: EngineSettings, /) -> None: ...
    def add(self, request: Request, /) -> int: ...
    def cancel(self, request: int, /) -> None: ...
    def step(
        self,
        model: Callable[..., Any],
        draft: Callable[..., Any] | None,
        updates: list[Any],
        /,
        *as_for_run: Any,
    ) -> list[KernelReport] | None:
        """Appends each request's id, its new scored and generated tokens, and any end to `updates`.

        A model takes the int32 tables of a batch in one buffer, their sizes, the adapter, whether the
        batch is padded, and its `fill_tokens`. It returns the fields of Logits.
        """

    def reset_cache(self, pages: int, /) -> None: ...
    def statistics(self) -> dict[str, int]: ...

def fields(operation: str, /) -> list[Field]: ...
def output_specs(operation: str, arguments: dict[str, Any], /) -> dict[str, Any]:
    """Checks the arguments, and returns the shape and dtype of each output that they need."""

def run(
    operation: str,
    arguments: dict[str, Any],
    device: int,
    stream: int,
    allocate: Callable[[int, int], torch.Tensor],
    settings: Settings,
    allow_tf32: bool,
    is_exact: bool,
    dry_run_target: tuple[int, int | None],
    /,
) -> list[KernelReport] | None: ...
def add_library_folder(folder: str, /) -> None: ...

class OnDemandMemory:
    """Takes up no room until a kernel writes it. Freeing it waits for the GPU."""

    def __init__(self, device: int, size: int, /) -> None: ...
    @property
    def address(self) -> int:
        """Zero if the system has no such memory."""

def before_raising_device_fault(action: Callable[[], None], /) -> None: ...
def raise_device_fault() -> None: ...
def may_have_device_fault() -> bool: ...
def peer_faults_thrown() -> int: ...
def compile(source: str, architecture: int, elsewhere: Callable[[], None] | None = None) -> str: ...
def cubin(source: str, architecture: int, /) -> bytes: ...
def needs_compiling(source: str, architecture: int, /) -> bool: ...
def nvrtc_path() -> str: ...
def nvrtc_version() -> str: ...
def driver_version() -> str: ...
def opened_libraries() -> dict[str, str]: ...
def prepare_cache() -> tuple[bytes, bool, int, int, int, int]:
    """Creates the kernel cache's folder if need be. Returns the fields of `_cli.cache.Cache`."""

def compile_counts() -> tuple[int, int]: ...
def read_by_linear_backward(
    arguments: dict[str, Any], is_on_cpu: bool, /
) -> tuple[list[bool], list[bool], list[bool]]:
    """Which operands, accumulators and results the backward pass reads."""

def check_muon_options(options: dict[str, Any], /) -> None: ...
def polar_express(steps: int, /) -> list[tuple[float, float, float]]: ...
def plan_moe(sizes: dict[str, Any], /) -> dict[str, int]: ...
def moe_stack_shapes(passes: int, /) -> tuple[tuple[int, int], tuple[int, int]]: ...
def moe_stack_usage(records: torch.Tensor, /) -> tuple[int, int, int]: ...

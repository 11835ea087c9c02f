"""`stretto info`. It runs a small operation on each device, and reports the libraries that this opened."""

import ctypes
import dataclasses
import importlib.metadata
import os
import platform
import re
from pathlib import Path

import torch

import stretto
from stretto import _native
from stretto._cli.cache import Cache
from stretto._cli.errors import CommandError, summary_of
from stretto._core import runtime

_OLDEST = {"torch": (2, 11), "transformers": (5, 17)}
_ONLY_FOR_GPU = "not opened; only a GPU needs it"


@dataclasses.dataclass(frozen=True)
class Finding:
    subject: str
    state: str
    fix: str | None = None
    # True if Stretto's calls fail until this is fixed. Other fixes only gain speed or features.
    is_fatal: bool = False


def _version_of(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _is_too_old(package: str, version: str) -> bool:
    return tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST[package]


def _install(package: str) -> str:
    return f'Run `pip install "{package}>={".".join(map(str, _OLDEST[package]))}"`.'


def transformers_problem() -> str | None:
    """A message if transformers is missing or too old, or else None."""
    version = _version_of("transformers")
    if version is not None and not _is_too_old("transformers", version):
        return None
    need = "transformers" if version is None else f"a newer transformers than {version}"
    return f"`patch`, `stretto compare` and `stretto precompile` need {need}. {_install('transformers')}"


def _packages() -> list[Finding]:
    build = f"built for CUDA {torch.version.cuda}" if torch.version.cuda else "built without CUDA"
    is_old = _is_too_old("torch", torch.__version__)
    torch_fix = f"PyTorch is too old. {_install('torch')}" if is_old else None
    return [
        Finding(
            "Stretto", f"{_version_of('stretto') or 'not installed'}, in {Path(stretto.__file__).parent}"
        ),
        Finding("Python", platform.python_version()),
        Finding("torch", f"{torch.__version__}, {build}", torch_fix, is_old),
        Finding("transformers", _version_of("transformers") or "not installed", transformers_problem()),
    ]


def _try_out(device: torch.device) -> str | None:
    """Runs a small GEMM on the tuned and the general path, and returns what went wrong, if anything.

    The operands are small integers, so the result must be exact.
    """
    x, w = torch.randint(-1, 2, (2, 128, 64), generator=torch.Generator().manual_seed(0))
    try:
        on_device = x.to(device, torch.bfloat16), w.to(device, torch.bfloat16)
        results = [stretto.linear(*on_device, torch.relu)]
        with stretto.general_path():
            results.append(stretto.linear(*on_device, torch.relu))
            # The CPU uses its library only for column-major operands, as those of a weight's gradient are.
            results.append(stretto.linear(*(each.T.contiguous().T for each in on_device), torch.relu))
        is_right = all(torch.equal(each.cpu(), (x @ w.T).relu().bfloat16()) for each in results)
    except (RuntimeError, ValueError) as error:
        return summary_of(error)
    return None if is_right else f"A test GEMM on {device} gave a wrong result. Please report this output."


def _cpu() -> Finding:
    problem = _try_out(torch.device("cpu"))
    state = f"{platform.machine()}; the test GEMM {'failed' if problem else 'is right'}"
    return Finding("CPU", state, problem, problem is not None)


def _gpu(index: int) -> Finding:
    card, problem = torch.cuda.get_device_properties(index), _try_out(torch.device("cuda", index))
    state = (
        f"{card.name}, compute capability {card.major}.{card.minor}, {card.total_memory / 2**30:.0f} GiB; "
        f"the test GEMM {'failed' if problem else 'is right'}"
    )
    if problem or 10 * card.major + card.minor == runtime.HOPPER:
        return Finding(f"GPU {index}", state, problem, problem is not None)
    slower = f"{card.name} takes the general path. The tuned one needs an H100 or H200."
    return Finding(f"GPU {index}", state, slower)


def _why_no_gpu(driver_version: str | None) -> str:
    if driver_version is None:
        return "For speed, use an H100 or H200 with NVIDIA's driver. The CPU back end is slower than PyTorch."
    if torch.version.cuda is None:
        return "There is an NVIDIA driver, but PyTorch was built without CUDA. Install a CUDA build of it."
    if int(driver_version.partition(".")[0]) < int(torch.version.cuda.partition(".")[0]):
        return (
            f"The driver supports CUDA {driver_version}, but PyTorch was built for {torch.version.cuda}. "
            "Update the driver, or install a PyTorch built for that CUDA."
        )
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return f"CUDA_VISIBLE_DEVICES is {visible!r}, which shows no GPU. Unset it."
    return "There is an NVIDIA driver, but PyTorch finds no GPU. See whether `nvidia-smi` lists one."


def _gpus_and_driver() -> list[Finding]:
    gpus = [_gpu(index) for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0)]
    try:
        version = _native.driver_version()
        state = f"for CUDA {version}, {_native.opened_libraries()['libcuda.so.1']}"
    except RuntimeError as error:
        version = None
        state = summary_of(error) if "libcuda.so.1" in _native.opened_libraries() else "not found"
    return [*(gpus or [Finding("GPU", "none", _why_no_gpu(version))]), Finding("Driver", state)]


def _nvrtc() -> Finding:
    try:
        return Finding("NVRTC", f"{_native.nvrtc_version()}, {_native.nvrtc_path()}")
    except RuntimeError as error:
        if not torch.cuda.is_available():
            return Finding("NVRTC", "not found; only a GPU and `stretto.kernels` need it")
        return Finding("NVRTC", "not usable", summary_of(error), is_fatal=True)


def _opened(stem: str) -> str | None:
    """The path of the library that Stretto has opened whose name starts with `stem`, if there is one."""
    return next((path for name, path in _native.opened_libraries().items() if name.startswith(stem)), None)


def _cublas() -> Finding:
    if (path := _opened("libcublas")) is None:
        return Finding("cuBLAS", "not opened" if torch.cuda.is_available() else _ONLY_FOR_GPU)
    numbers = [ctypes.c_int() for _ in ("major", "minor", "patch")]
    for kind, number in enumerate(numbers):
        ctypes.CDLL(path).cublasGetProperty(kind, ctypes.byref(number))
    return Finding("cuBLAS", f"{'.'.join(str(number.value) for number in numbers)}, {path}")


def _cpu_blas() -> Finding:
    if (path := _opened("libscipy_openblas")) is None:
        return Finding("CPU BLAS", "not found")
    for name in ("scipy_openblas_get_config", "openblas_get_config"):
        if describe := getattr(ctypes.CDLL(path), name, None):
            describe.restype = ctypes.c_char_p
            return Finding("CPU BLAS", f"{' '.join(describe().decode().split()[:2])}, {path}")
    return Finding("CPU BLAS", path)


def _cache() -> Finding:
    try:
        cache = Cache.prepare()
    except CommandError as error:
        return Finding("Kernel cache", "not usable", str(error), is_fatal=True)
    return Finding("Kernel cache", str(cache), cache.problem())


def _switches() -> list[Finding]:
    effects = {
        "STRETTO_GENERAL_PATH": "turns the tuned GEMM off",
        "STRETTO_DEBUG": "builds kernels for debugging",
    }
    return [
        Finding("Environment", f"{name}=1", f"{name}=1 {effect}. Unset it for speed.")
        for name, effect in effects.items()
        if os.environ.get(name) == "1"
    ]


def report_on_machine() -> int:
    """Prints the report, and returns the exit status."""
    # The devices are tested first, because that opens the libraries that are reported next.
    findings = [
        *_packages(),
        _cpu(),
        *_gpus_and_driver(),
        _nvrtc(),
        _cublas(),
        _cpu_blas(),
        _cache(),
        *_switches(),
    ]
    for finding in findings:
        print(f"{finding.subject:<14}{finding.state}")
    fixes = dict.fromkeys(finding.fix for finding in findings if finding.fix)
    print("\nTo fix:" if fixes else "\nNothing to fix.")
    for fix in fixes:
        print(f"- {fix}")
    return int(any(finding.is_fatal for finding in findings))

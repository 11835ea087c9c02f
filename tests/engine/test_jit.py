"""The kernel cache: sharing it between threads and processes, damage to it, and what new sizes add."""

import os
import re
import runpy
import stat
import subprocess
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import stretto
from stretto import _native
from stretto._core import kernel_listing
from stretto._core.parallel_compile import compile_in_background, compile_sources
from tests.support.models import gemma3, llama, loss_and_gradients, olmo2, tokens, with_lora
from tests.support.slow import slow

SOURCE = 'extern "C" __global__ void fill(float* out) { out[0] = 1; }'
# Loads the extension alone, because importing PyTorch in each process would be most of this file's time.
SCRIPT = """
import importlib.util, sys
spec = importlib.util.spec_from_file_location("_native", sys.argv[1])
native = importlib.util.module_from_spec(spec)
spec.loader.exec_module(native)
for folder in sys.argv[4:]:
    native.add_library_folder(folder)
{prelude}
assert "Used" in native.compile(sys.argv[2], int(sys.argv[3]))
print(*native.compile_counts())
"""
COMPILED, FROM_DISK = "1 0", "0 1"


def compile_in_new_process(cache, source=SOURCE, architecture=90, prelude="", **environment):
    folders = [os.path.join(entry, "nvidia/cu13/lib") for entry in sys.path]
    script = SCRIPT.format(prelude=prelude)
    command = [sys.executable, "-c", script, _native.__file__, source, str(architecture), *folders]
    environment = {**os.environ, "STRETTO_DEBUG": "0", "STRETTO_CACHE_DIR": str(cache), **environment}
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout.strip()


def test_the_key_covers_source_architecture_options_headers_and_compiler(tmp_path):
    cache = tmp_path / "new" / "cache"
    assert [compile_in_new_process(cache) for _ in range(2)] == [COMPILED, FROM_DISK]
    assert stat.S_IMODE(cache.stat().st_mode) == 0o700
    (entry,) = cache.iterdir()
    assert stat.S_IMODE(entry.stat().st_mode) == 0o600
    assert b"nvrtc 1" in entry.read_bytes() and b"\nheaders " in entry.read_bytes()
    assert compile_in_new_process(cache, SOURCE.replace("= 1", "= 2")) == COMPILED
    assert compile_in_new_process(cache, architecture=80) == COMPILED
    assert compile_in_new_process(cache, STRETTO_DEBUG="1") == COMPILED


def test_a_headers_digest_changes_with_all_that_it_includes_and_with_nothing_else():
    own_digests = runpy.run_path(str(Path(__file__).parents[2] / "cmake/bundle_headers.py"))["own_digests"]
    headers = {"a": "#include <b>", "b": "#include <c>", "c": "#include <a>", "apart": "", "nvidia": ""}
    own = headers.keys() - {"nvidia"}

    def changed_by(edited):
        before, after = own_digests(own, headers), own_digests(own, headers | {edited: "int x;"})
        return {name for name in own if before[name] != after[name]}

    assert changed_by("c") == {"a", "b", "c"}
    assert changed_by("apart") == {"apart"}
    assert changed_by("nvidia") == own


def test_the_key_has_the_digest_of_each_header_that_the_source_includes(tmp_path):
    for source in (SOURCE, f'#include "kernels/common/formats.hpp"\n{SOURCE}'):
        compile_in_new_process(tmp_path, source)
    digests = [re.search(rb"\nheaders (\w+)", entry.read_bytes())[1] for entry in tmp_path.iterdir()]
    assert sorted(map(len, digests)) == [64, 128]


def test_eight_processes_start_on_an_empty_cache(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        assert COMPILED in list(pool.map(compile_in_new_process, [tmp_path] * 8))
    assert len(list(tmp_path.iterdir())) == 1
    assert compile_in_new_process(tmp_path) == FROM_DISK


def test_a_tilde_in_the_folders_name_is_the_home_folder(tmp_path):
    assert compile_in_new_process("~/kernels", HOME=str(tmp_path)) == COMPILED
    assert compile_in_new_process(tmp_path / "kernels") == FROM_DISK


def test_threads_compile_a_kernel_once(tmp_path, monkeypatch):
    monkeypatch.setenv("STRETTO_CACHE_DIR", str(tmp_path))
    source, (compiled, from_disk) = f"{SOURCE} // {uuid.uuid4()}", _native.compile_counts()
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(_native.compile, [source] * 8, [90] * 8))) == 1
    assert _native.compile_counts() == (compiled + 1, from_disk)


DAMAGE = {
    "empty": lambda data: b"",
    "truncated": lambda data: data[: len(data) // 2],
    "one bit": lambda data: data[:-100] + bytes([data[-100] ^ 1]) + data[-99:],
    "other headers": lambda data: data.replace(b"\nheaders ", b"\nheaders 0"),
    "nonsense": lambda data: b"1 99999999999999999999\n" + data,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_entry_is_rebuilt(tmp_path, damage):
    compile_in_new_process(tmp_path)
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(DAMAGE[damage](entry.read_bytes()))
    assert [compile_in_new_process(tmp_path) for _ in range(2)] == [COMPILED, FROM_DISK]


def test_an_unusable_folder_only_costs_time(tmp_path):
    (tmp_path / "file").touch()
    for folder in (tmp_path / "file", tmp_path / "file" / "below", "/proc/stretto"):
        assert [compile_in_new_process(folder) for _ in range(2)] == [COMPILED, COMPILED]


def test_an_entry_that_cannot_be_replaced_only_costs_time(tmp_path):
    compile_in_new_process(tmp_path)
    (entry,) = tmp_path.iterdir()
    entry.unlink()
    entry.mkdir()
    assert compile_in_new_process(tmp_path) == COMPILED
    assert list(tmp_path.iterdir()) == [entry]


def test_a_read_only_folder_is_read_and_left_alone(tmp_path):
    # Root ignores permissions, so the process drops that user once it has loaded NVRTC and entered the
    # folder.
    prelude = f"import os; native.nvrtc_path(); os.chdir({str(tmp_path)!r}); os.getuid() or os.setuid(65534)"
    compile_in_new_process(tmp_path)
    (entry,) = tmp_path.iterdir()
    entry.chmod(0o444)
    tmp_path.chmod(0o555)
    assert compile_in_new_process(".", prelude=prelude) == FROM_DISK
    assert compile_in_new_process(".", SOURCE.replace("= 1", "= 2"), prelude=prelude) == COMPILED
    assert list(tmp_path.iterdir()) == [entry]


@pytest.mark.parametrize("room", [0, 100])
def test_a_full_folder_keeps_no_part_of_an_entry(tmp_path, room):
    # Past this limit a write fails or is cut short, as on a full disk.
    prelude = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({room}, {room}))"
    assert compile_in_new_process(tmp_path, prelude=prelude) == COMPILED
    assert not list(tmp_path.iterdir())
    assert [compile_in_new_process(tmp_path) for _ in range(2)] == [COMPILED, FROM_DISK]


def give_away(entry):
    if os.getuid() != 0:
        pytest.skip("only root can give a file to another user")
    os.chown(entry, 65534, -1)


def replace_with_a_pipe(entry):
    entry.unlink()
    os.mkfifo(entry)


@pytest.mark.parametrize(
    "change",
    [lambda entry: entry.chmod(0o620), lambda entry: entry.chmod(0o602), give_away, replace_with_a_pipe],
    ids=["group may write", "all may write", "another owner", "a pipe"],
)
def test_an_entry_that_another_user_could_have_written_is_not_run(tmp_path, change):
    compile_in_new_process(tmp_path)
    change(*tmp_path.iterdir())
    assert [compile_in_new_process(tmp_path) for _ in range(2)] == [COMPILED, FROM_DISK]


def last_used(file, hours_ago):
    os.utime(file, (time.time() - 3600 * hours_ago,) * 2)
    return file


def file_of(path, kib):
    path.write_bytes(bytes(kib << 10))
    return path


def test_a_full_cache_drops_the_entries_that_went_unused_the_longest(tmp_path):
    compile_in_new_process(tmp_path)
    oldest_but_used = last_used(*tmp_path.iterdir(), 100)
    others = [last_used(file_of(tmp_path / f"{age}f.kernel", 300), age) for age in range(1, 6)]
    assert compile_in_new_process(tmp_path, STRETTO_CACHE_MIB="1") == FROM_DISK
    assert compile_in_new_process(tmp_path, SOURCE.replace("= 1", "= 2"), STRETTO_CACHE_MIB="1") == COMPILED
    assert [each.exists() for each in others] == [True, True, True, False, False]
    assert oldest_but_used.exists() and len(list(tmp_path.iterdir())) == 5


def test_only_entries_and_abandoned_drafts_are_ever_removed(tmp_path):
    names = ["notes.txt", "mine.kernel", ".kernel", "1f.kernel.backup-2", "1f.kernels"]
    kept = [last_used(file_of(tmp_path / name, 1100), 100) for name in names]
    kept.append(file_of(tmp_path / "2f.kernel.aB3xYz", 1100))
    abandoned = last_used(file_of(tmp_path / "3f.kernel.aB3xYz", 1), 2)
    assert [compile_in_new_process(tmp_path, STRETTO_CACHE_MIB="1") for _ in range(2)] == [
        COMPILED,
        FROM_DISK,
    ]
    assert all(each.exists() for each in kept) and not abandoned.exists()


def test_a_compiler_error_is_an_exception_every_time():
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"(?s)could not compile.*nonsense"):
            _native.compile("nonsense", 90)


@pytest.mark.parametrize("problem", [None, "no cache folder", "no interpreter"])
def test_other_processes_compile_where_they_can(tmp_path, monkeypatch, problem):
    (tmp_path / "file").touch()
    monkeypatch.setenv(
        "STRETTO_CACHE_DIR", str(tmp_path / ("file" if problem == "no cache folder" else "cache"))
    )
    if problem == "no interpreter":
        monkeypatch.setattr(sys, "executable", str(tmp_path / "missing"))
    compiled, from_disk = _native.compile_counts()
    compile_sources([(f"{SOURCE} // {uuid.uuid4()}", 90) for _ in range(3)] * 2)
    assert _native.compile_counts() == ((compiled + 3, from_disk) if problem else (compiled, from_disk + 3))


def test_a_launch_waits_for_a_kernel_that_another_process_is_compiling(tmp_path, monkeypatch):
    monkeypatch.setenv("STRETTO_CACHE_DIR", str(tmp_path))
    has_begun, run = threading.Event(), subprocess.run
    monkeypatch.setattr(subprocess, "run", lambda *args, **kwargs: (has_begun.set(), run(*args, **kwargs)))
    source, (compiled, from_disk) = f"{SOURCE} // {uuid.uuid4()}", _native.compile_counts()
    compile_in_background([(source, 90)])
    assert has_begun.wait(60) and _native.cubin(source, 90)
    assert _native.compile_counts() == (compiled, from_disk + 1)


def test_an_error_in_another_process_is_raised_here():
    with pytest.raises(RuntimeError, match="undeclared_name"):
        compile_sources([(SOURCE.replace("= 1", "= undeclared_name"), 90)])


def llama_with_lora(*place, **changes):
    pytest.importorskip("peft")
    return with_lora(llama(*place, **changes), lora_dropout=0.1).to(place[0])


# A hundred token counts from 1000 to 9000, as one sequence and as several.
SHAPES = [(1 + count % 3, count // (1 + count % 3)) for count in range(1003, 8900, 79)]
# Several sequences of a ragged length need one kernel that other calls do not: a copy of the RoPE tables.
WARM_UP = (2, 501)


@pytest.mark.parametrize(
    ("share", "family"), [(0, llama), slow(1, gemma3), (2, olmo2), slow(3, llama_with_lora)]
)
def test_a_model_plans_no_kernel_for_a_new_token_count(share, family):
    model = stretto.patch(family("meta", torch.bfloat16))

    def kernels(batch, length):
        ids = tokens("meta", (batch, length))
        # Given a 4-D mask, transformers reads no tensor's values, which meta tensors do not have.
        mask = torch.empty(batch, 1, length, length, dtype=torch.bool, device="meta")
        with kernel_listing.recording() as launched:
            model(input_ids=ids, attention_mask=mask, labels=ids, use_cache=False).loss.backward()
        return {(kernel.name, kernel.source) for kernel in launched if kernel.source}

    warm = kernels(*WARM_UP)
    assert warm
    assert [name for name, _ in warm - kernels(2, 512)] in ([], ["stretto_map_copy"])
    for shape in [(1, 4096), (8, 1024), *SHAPES[share::4]]:
        assert kernels(*shape) <= warm, shape


@pytest.mark.hopper
def test_a_model_compiles_nothing_for_a_hundred_token_counts():
    model = stretto.patch(llama("cuda", torch.bfloat16))
    # cuDNN would make a plan of its own for each length.
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        loss_and_gradients(model, tokens("cuda", WARM_UP))
        counts = _native.compile_counts()
        for shape in SHAPES:
            assert loss_and_gradients(model, tokens("cuda", shape))["loss"].isfinite()
            assert _native.compile_counts() == counts, shape

"""`stretto serve`."""

import contextlib
import json
import os
import socket
import subprocess
import sys

import httpx2
import pytest
from transformers.distributed import DistributedConfig

import stretto
from stretto._cli import main, serve
from stretto._server.listening import Server
from tests.support.server import shared_engine
from tests.support.serving import byte_tokenizer, served


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.delenv("STRETTO_API_KEY", raising=False)


@pytest.fixture
def started(monkeypatch):
    """The command stops where it would serve, and no socket listens. This lists each app and its address."""
    found = []
    monkeypatch.setattr(serve, "_engine", lambda *_: shared_engine())
    monkeypatch.setattr("transformers.utils.logging.set_verbosity_error", lambda: None)
    monkeypatch.setattr(socket.socket, "listen", lambda *_: None)
    monkeypatch.setattr(
        Server, "serve_on", lambda self, bound: found.append((self._app, bound.getsockname()[0]))
    )
    return found


def run(*options):
    return main(["serve", "org/model", "--port", "0", *map(str, options)])


def test_it_binds_to_loopback_and_checks_the_host(started):
    assert run("--allow-host", "proxy.example") == 0
    [(app, address)] = started
    assert (address, app._names) == ("127.0.0.1", ["org/model"])
    assert app._guard._hosts == {"localhost", "127.0.0.1", "::1", "proxy.example"}


def test_another_address_needs_a_key_or_a_waiver(started, monkeypatch, capsys):
    assert run("--host", "0.0.0.0") == 2 and "--allow-no-key" in capsys.readouterr().err and not started
    assert run("--host", "0.0.0.0", "--allow-no-key") == 0
    monkeypatch.setenv("STRETTO_API_KEY", "swordfish")
    assert run("--host", "0.0.0.0") == 0 and "swordfish" not in capsys.readouterr().err
    assert [(app._has_keys, app._guard._hosts) for app, _ in started] == [(False, None), (True, None)]


@pytest.mark.parametrize(
    ("content", "keys"),
    [(b"\xef\xbb\xbfone\r\n\r\ntwo\n", 2), (b"\n", 0), (b"sword fish", 0), (b"sword\xff", 0), (None, 0)],
    ids=["two", "empty", "space", "not ASCII", "missing"],
)
def test_a_file_of_keys(started, tmp_path, capsys, content, keys):
    if content is not None:
        (tmp_path / "keys").write_bytes(content)
    assert run("--api-key-file", tmp_path / "keys") == (0 if keys else 2)
    assert (
        sum(len(app._guard._digests) for app, _ in started) == keys and "sword" not in capsys.readouterr().err
    )


def test_an_empty_key_does_not_leave_the_server_open(started, monkeypatch, capsys):
    monkeypatch.setenv("STRETTO_API_KEY", "")
    assert run() == 2 and "must not be empty" in capsys.readouterr().err


def test_a_port_in_use_is_reported_before_the_model_loads(capsys):
    with socket.create_server(("127.0.0.1", 0)) as own:
        assert run("--port", own.getsockname()[1]) == 2
    assert "already in use" in capsys.readouterr().err


@pytest.mark.parametrize("adapter", ["path", "a.b=path", "org/model=path"])
def test_an_adapter_needs_a_name_of_its_own(adapter, capsys):
    assert run("--adapter", adapter) == 2 and "--adapter" in capsys.readouterr().err


def test_a_fault_ends_the_command_with_an_error(started, monkeypatch, capsys):
    monkeypatch.setattr("stretto.server.App.fault", RuntimeError("CUDA error"))
    assert run() == 1 and "the engine has failed: CUDA error" in capsys.readouterr().err


def test_a_models_own_code_is_never_run(tmp_path, capsys):
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": classes}))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert main(["serve", str(tmp_path), "--port", "0"]) == 2
    assert "cannot be served" in capsys.readouterr().err and not (tmp_path / "ran").exists()


@contextlib.contextmanager
def serving(folder, launcher=(), **environment):
    """Runs the command on a tiny model, and gives its process and its address."""
    served(num_hidden_layers=1, max_position_embeddings=512, num_key_value_heads=2).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    command = [
        sys.executable,
        *launcher,
        "-m",
        "stretto",
        "serve",
        folder,
        "--port",
        "0",
        "--cache-bytes",
        "1000000",
    ]
    environment |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, env=os.environ | environment
    ) as process:
        try:
            yield process, next(each for each in process.stderr if each.startswith("Serving")).split()[-1]
        finally:
            process.terminate()


def check_sigterm_lets_a_stream_finish(process, url, name):
    body = {"model": name, "prompt": "a", "max_tokens": 300, "ignore_eos": True, "stream": True}
    with httpx2.stream("POST", f"{url}/v1/completions", json=body, trust_env=False, timeout=60) as stream:
        process.terminate()
        *_, last, done = filter(None, stream.iter_lines())
    assert '"finish_reason":"length"' in last and done == "data: [DONE]"


def test_sigterm_finishes_what_is_running(tmp_path):
    with serving(tmp_path) as (process, url):
        check_sigterm_lets_a_stream_finish(process, url, str(tmp_path))
        assert (process.wait(60), process.stderr.read()) == (0, "")


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(DistributedConfig, "ep_size"), reason="needs a newer transformers")
def test_two_ranks_serve_one_model(tmp_path):
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", *rendezvous]
    with serving(tmp_path, launcher, GLOO_SOCKET_IFNAME="lo") as (process, url):
        body = {"prompt": [5, 6, 7, 8], "max_tokens": 0, "echo": True, "logprobs": 0}
        [choice] = httpx2.post(f"{url}/v1/completions", json=body, trust_env=False, timeout=60).json()[
            "choices"
        ]
        expected = stretto.Engine(tmp_path, cache_bytes=1 << 20).score([5, 6, 7, 8])
        assert choice["logprobs"]["token_logprobs"][1:] == pytest.approx(expected[1:], abs=0.02)
        check_sigterm_lets_a_stream_finish(process, url, str(tmp_path))
        errors = process.stderr.read()
        assert "stretto:" not in errors and "SIGKILL" not in errors

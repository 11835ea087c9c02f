"""`stretto serve`."""

import json
import os
import signal
import socket
import subprocess
import sys

import httpx2
import pytest

from stretto._cli import main, serve
from stretto._server.listening import Server
from tests.support.server import shared_engine, tiny_model
from tests.support.serving import byte_tokenizer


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


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_sigterm_finishes_what_is_running(tmp_path, ranks):
    tiny_model().save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    command = [sys.executable, "-m", "stretto", "serve", tmp_path, "--port", "0", "--cache-bytes", "1000000"]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            url = next(each for each in process.stderr if each.startswith("Serving")).split()[-1]
            body = {
                "model": str(tmp_path),
                "prompt": "a",
                "max_tokens": 300,
                "ignore_eos": True,
                "stream": True,
            }
            with httpx2.stream(
                "POST", f"{url}/v1/completions", json=body, trust_env=False, timeout=60
            ) as stream:
                process.send_signal(signal.SIGTERM)
                *_, last, done = filter(None, stream.iter_lines())
            assert '"finish_reason":"length"' in last and done == "data: [DONE]"
            assert (process.wait(60), process.stderr.read()) == (0, "")
        finally:
            process.kill()

"""`stretto serve`."""

import contextlib
import importlib.util
import ipaddress
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from stretto._cli.errors import CommandError, summary_of
from stretto._serving.engine import Engine

KEY_VARIABLE = "STRETTO_API_KEY"
_PACKAGES = ("starlette", "uvicorn", "pydantic", "llguidance", "prometheus_client")


@contextlib.contextmanager
def _explained(failure: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise CommandError(f"{failure}: {summary_of(error)}") from error


def _keys(file: Path | None) -> list[str]:
    from stretto._server.guard import check_keys

    if file is None and KEY_VARIABLE not in os.environ:
        return []
    source = KEY_VARIABLE if file is None else f"--api-key-file {file}"
    with _explained(f"{source} cannot be used"):
        text = os.environ[KEY_VARIABLE] if file is None else file.read_text("utf-8-sig", "replace")
        # An empty source is a mistake, and must not leave the server open.
        keys = [each.strip() for each in text.splitlines() if each.strip()] or [""]
        check_keys(keys)
    return keys


def _adapter_paths(adapters: Sequence[str], name: str) -> dict[str, str]:
    paths: dict[str, str] = {}
    for each in adapters:
        own, _, path = each.partition("=")
        if not own or not path or "." in own:
            raise CommandError(f"--adapter is {each!r}, but must be NAME=PATH, with no dot in the name.")
        if own in paths or own == name:
            raise CommandError(f"--adapter {own} has the name of the model or of another adapter. Rename it.")
        paths[own] = path
    return paths


def _engine(model: str, adapters: dict[str, str], options: dict[str, Any]) -> Engine:
    from stretto._serving.loading import load_model

    with _explained(f"{model!r} cannot be served"):
        if not adapters:
            return Engine(model, **options)
        loaded = load_model(model)
        for name, path in adapters.items():
            loaded.load_adapter(path, name)
        loaded.disable_adapters()  # A request that names the model itself gets none.
        return Engine(loaded.requires_grad_(False), model, frozen=True, **options)


def _join_ranks(stack: contextlib.ExitStack) -> Any:
    """Each rank of torchrun takes the GPU of its local number."""
    with _explained("the ranks cannot meet"):
        if has_gpu := torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl" if has_gpu else "gloo")
    stack.callback(dist.destroy_process_group)
    return dist.group.WORLD


def _follow(model: str, options: dict[str, Any]) -> int:
    with contextlib.ExitStack() as stack:
        engine = _engine(model, {}, {**options, "group": _join_ranks(stack)})
        # torchrun sends these to every rank, but rank 0 needs the others until its requests have finished.
        for each in (signal.SIGTERM, signal.SIGINT):
            signal.signal(each, signal.SIG_IGN)
        with _explained("this rank has stopped"):
            engine.follow()
    return 0


def serve(
    model: str,
    host: str,
    port: int,
    name: str | None,
    api_key_file: Path | None,
    allow_no_key: bool,
    allow_host: Sequence[str],
    adapter: Sequence[str],
    queue: int | None,
    **options: Any,
) -> int:
    """`options` go to `Engine`."""
    if missing := [each for each in _PACKAGES if importlib.util.find_spec(each) is None]:
        raise CommandError(
            f'serve needs {", ".join(missing)}. Run `pip install ".[serve]"` in Stretto\'s folder.'
        )
    from transformers.utils import logging

    from stretto._server.guard import LOOPBACK_NAMES
    from stretto._server.listening import Server, bound_socket
    from stretto.server import App, Limits

    name = model if name is None else name
    keys, adapters = _keys(api_key_file), _adapter_paths(adapter, name)
    is_divided = dist.is_torchelastic_launched() and int(os.environ["WORLD_SIZE"]) > 1
    if is_divided and adapters:
        raise CommandError("--adapter cannot be used with several ranks. Merge the adapter into the model.")
    if is_divided and int(os.environ["RANK"]) > 0:
        return _follow(model, options)
    limits = Limits() if queue is None else Limits(queue=queue)
    with _explained(f"cannot listen on --host {host!r} and --port {port}"):
        bound = bound_socket(host, port, limits.client_seconds)
    with bound, contextlib.ExitStack() as stack:
        address, port = bound.getsockname()[:2]
        is_local = ipaddress.ip_address(address).is_loopback
        if not (is_local or keys or allow_no_key):
            raise CommandError(
                f"--host {host} lets other machines use the model. Set {KEY_VARIABLE} or pass "
                "--api-key-file, or pass --allow-no-key to let anyone in."
            )
        hosts = [*LOOPBACK_NAMES, host, address, *allow_host] if is_local or allow_host else None
        engine = _engine(model, adapters, {**options, "group": _join_ranks(stack) if is_divided else None})
        stack.callback(engine.close)
        with _explained(f"{model!r} cannot be served"):
            app = App(engine, name, api_keys=keys, hosts=hosts, limits=limits)
        logging.set_verbosity_error()  # Some of its warnings quote their input.
        url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        server = Server(app)
        bound.listen(server.config.backlog)
        print(f"{engine.explain()}\nServing {name} at {url}", file=sys.stderr, flush=True)
        server.serve_on(bound)
    if app.fault is not None:
        # It comes from a trial request of the server's own, so its message holds nothing of a client's.
        print(f"stretto: the engine has failed: {summary_of(app.fault)}", file=sys.stderr)
    return 0 if app.fault is None else 1

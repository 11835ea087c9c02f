"""Times the HTTP front alone. The engine's steps are replaced by ones that play back the README's tokens."""

import argparse
import asyncio
import itertools
import multiprocessing
import socket
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from bench.server import client

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (Path(__file__).parents[2] / "README.md").read_text()


class Playback:
    """It stands in for the engine's loop. A step sleeps, as if for a GPU, and gives each request a token."""

    def __init__(self, settings: Any, tokens: list[int], seconds: float) -> None:
        self.settings, self._tokens, self._seconds = settings, tokens, seconds
        self._jobs: dict[Any, int] = {}
        self._numbers = itertools.count()

    def submit(self, requests: Sequence[Any], _: Any) -> list[Any]:
        from stretto._serving.completions import Job

        new = {Job(next(self._numbers)): each.max_tokens for each in requests}
        self._jobs |= new
        return list(new)

    def cancel(self, jobs: Sequence[Any]) -> None:
        for job in jobs:
            self._jobs.pop(job, None)

    def step(self) -> None:
        time.sleep(self._seconds)
        for job, length in self._jobs.items():
            count = len(job.generated)
            job.add([], [(self._tokens[count], -1.0, [])], "length" if count + 1 == length else None)
        self.cancel([job for job in self._jobs if job.has_ended()])

    def run_until(self, _: Callable[[], bool]) -> None:
        self.step()

    def statistics(self) -> dict[str, int]:
        return {"running": len(self._jobs)}


def serve(bound: socket.socket, step_seconds: float) -> None:
    import transformers

    import stretto
    from stretto._server.listening import Server
    from stretto.server import App

    sizes: dict[str, Any] = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=49152, num_hidden_layers=1, **sizes)
    engine: Any = stretto.Engine(
        transformers.LlamaForCausalLM(config), TOKENIZER, cache_bytes=1 << 24, frozen=True
    )
    engine.generate([0], 1)
    engine._loop = Playback(engine._loop.settings, engine.tokenizer.encode(TEXT), step_seconds)
    Server(App(engine, "playback")).serve_on(bound)


async def measure(port: int, clients: int, tokens: int, rounds: int) -> None:
    body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": tokens, "stream": True}
    await client.call(port, "/v1/chat/completions", {**body, "max_tokens": 1})
    for _ in range(rounds):
        before, start = await client.metrics(port), time.monotonic()
        answers = await asyncio.gather(
            *(client.call(port, "/v1/chat/completions", body) for _ in range(clients))
        )
        seconds, after = time.monotonic() - start, await client.metrics(port)
        busy = after["process_cpu_seconds_total"] - before["process_cpu_seconds_total"]
        streams = [client.events_in(content)[1:] for _, content in answers]
        texts = {"".join(each["choices"][0]["delta"].get("content", "") for each in own) for own in streams}
        if len(texts) > 1 or not all(each and TEXT.startswith(each.rstrip("\ufffd")) for each in texts):
            raise SystemExit(f"The streamed texts are wrong. They end in {[each[-40:] for each in texts]}.")
        total = clients * tokens
        print(
            f"{total / seconds:,.0f} tokens a second, {total / busy:,.0f} a second of the server's CPU time, "
            f"{total / sum(map(len, streams)):.2f} a chunk"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=512, help="of each answer")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--step-ms", type=float, default=4)
    options = parser.parse_args()
    with socket.socket(proto=socket.IPPROTO_TCP) as bound:
        bound.bind(("127.0.0.1", 0))
        bound.listen(options.clients)
        port = bound.getsockname()[1]
        server = multiprocessing.get_context("fork").Process(
            target=serve, args=(bound, options.step_ms / 1000)
        )
        server.start()
    try:
        asyncio.run(measure(port, options.clients, options.tokens, options.rounds))
    finally:
        server.terminate()
        server.join()


if __name__ == "__main__":
    main()

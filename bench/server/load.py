"""Loads a running server on loopback, with clients that check every answer, and then overfills its queue."""

import argparse
import asyncio
import collections
import json
import random
import resource
import time
from typing import Any

from bench.server import client

PATH = "/v1/completions"
CASES = 128


def body_of(case: int) -> dict[str, Any]:
    """Many prompts share their first page."""
    prompt = f"Story {case % 8}. " * (case % 13) + f"Case {case}:"
    return {
        "prompt": prompt,
        "seed": case,
        "max_tokens": 8 + case % 57,
        "stream": case % 4 > 0,
        "logprobs": 0,
    }


def answer_in(content: bytes) -> tuple[str, list[float]]:
    choices = [each["choices"][0] for each in client.events_in(content) or [json.loads(content)]]
    values = [value for each in choices for value in each["logprobs"]["token_logprobs"]]
    return "".join(each["text"] for each in choices), values


async def keep_calling(
    port: int, seed: int, end: float, expected: list[Any], counts: collections.Counter[str]
) -> None:
    rng, wait = random.Random(seed), 1.0
    while (start := time.monotonic()) < end:
        case = rng.randrange(CASES)
        if rng.random() < 0.1:
            async with client.sent(port, PATH, body_of(case)):
                await asyncio.sleep(rng.uniform(0, wait))
            counts["hung up"] += 1
            continue
        status, content = await client.call(port, PATH, body_of(case))
        wait = time.monotonic() - start
        counts["right" if status == 200 and answer_in(content) == expected[case] else "wrong"] += 1


async def report(port: int, label: str) -> float:
    """Returns how much the server holds for requests."""
    found = await client.metrics(port)
    pages, running, waiting = (found[f"stretto_{each}"] for each in ("used_pages", "running", "waiting"))
    left = found.get(f'stretto_requests_total{{route="{PATH}",status="499"}}', 0)
    memory, preemptions = found["process_resident_memory_bytes"] / 2**20, found["stretto_preemptions_total"]
    print(
        f"{label}: {memory:.1f} MiB, {pages:.0f} pages, {running:.0f} running, {waiting:.0f} waiting, "
        f"{left:.0f} cancelled, {preemptions:.0f} preemptions",
        flush=True,
    )
    return pages + running + waiting


async def run(port: int, clients: int, seconds: float, flood: int) -> bool:
    expected = [answer_in((await client.call(port, PATH, body_of(each)))[1]) for each in range(CASES)]
    counts: collections.Counter[str] = collections.Counter()
    end = time.monotonic() + seconds
    tasks = [asyncio.create_task(keep_calling(port, each, end, expected, counts)) for each in range(clients)]
    while (await asyncio.wait(tasks, timeout=seconds / 10))[1]:
        await report(port, str(dict(counts)))
    await asyncio.gather(*tasks)
    await asyncio.sleep(2)
    held = await report(port, f"{dict(counts)}, at the end")
    body = {"prompt": "a", "max_tokens": 32, "ignore_eos": True}
    answers = await asyncio.gather(*(client.call(port, PATH, body) for _ in range(flood)))
    statuses = collections.Counter(status for status, _ in answers)
    await asyncio.sleep(2)
    held += await report(port, f"{flood} requests at once got {dict(statuses)}")
    return not (held or counts["wrong"] or statuses.keys() - {200, 429})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--clients", type=int, default=256)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--flood", type=int, default=10240)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    raise SystemExit(0 if asyncio.run(run(**vars(parser.parse_args()))) else 1)


if __name__ == "__main__":
    main()

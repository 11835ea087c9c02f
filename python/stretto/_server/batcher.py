"""Runs the texts of separate requests through an encoder together."""

import asyncio
import collections
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from stretto._serving.encoding.encoder import Encoder
from stretto._serving.encoding.rows import Tokens


class Batcher:
    """A batch takes whatever has arrived while the one before it ran, so no request waits for company.

    If a batch fails and a trial text then fails too, as after a CUDA fault, that error is kept as `fault`.
    """

    def __init__(self, encoder: Encoder) -> None:
        self._encoder, self._thread = encoder, ThreadPoolExecutor(1, "stretto-encoder")
        self._pending: collections.deque[tuple[list[Tokens], Future[Tensor]]] = collections.deque()
        self.running = 0
        self.fault: Exception | None = None
        self._try_a_text()

    async def run(self, tokens: list[Tokens]) -> Tensor:
        """A large request goes a batch at a time, so that others get their turns and it can be cancelled."""
        pieces: list[list[Tokens]] = []
        room = 0
        for each in tokens:
            if len(each) > room:
                pieces.append([])
                room = self._encoder.row_tokens
            pieces[-1].append(each)
            room -= len(each)
        results = []
        for piece in pieces:
            future: Future[Tensor] = Future()
            self._pending.append((piece, future))
            self._thread.submit(self._run_pending)
            results.append(await asyncio.wrap_future(future))
        return torch.cat(results)

    def _run_pending(self) -> None:
        taken, room = [], self._encoder.row_tokens
        while self._pending and room > 0:
            piece, future = self._pending.popleft()
            if future.set_running_or_notify_cancel():
                taken.append((piece, future))
                room -= sum(map(len, piece))
        if not taken:
            return
        self.running = len(taken)
        try:
            joined = self._encoder.run([each for piece, _ in taken for each in piece])
            for (_, future), own in zip(taken, joined.split([len(piece) for piece, _ in taken]), strict=True):
                future.set_result(own)
        except Exception as error:
            try:
                self._try_a_text()
            except Exception as lasting:
                self.fault = lasting
            for _, future in taken:
                future.set_exception(error)
        self.running = 0

    def _try_a_text(self) -> None:
        query = "a" if self._encoder.kind == "rerank" else None
        self._encoder.run(self._encoder.tokenize(["a"], query, truncate=True))

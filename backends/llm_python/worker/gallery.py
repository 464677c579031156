"""The images of rank 0's sequences. A job with images waits here while a thread decodes them, so no stream stalls."""

import functools
import hashlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TYPE_CHECKING

import torch
from msgspec.structs import replace
from torch import Tensor

from llm_python.contract.errors import InvalidRequestError, SetupError
from llm_python.contract.jobs import ImageSpan, Job, Update
from llm_python.engine.scheduler import Scheduler, Step
from llm_python.text.images import decode, file_of

if TYPE_CHECKING:
    from llm_python.models.vision import Tiles, Vision

_DECODED_AHEAD = 8
"""Tiles are larger than files, so only this many sequences may have them while they wait for room."""

_IDLE_SECONDS = 0.01


class Gallery:
    def __init__(self, vision: "Vision", scheduler: Scheduler, pass_on: Callable[[int, Job], None]) -> None:
        self._vision, self._scheduler, self._pass_on = vision, scheduler, pass_on
        self._thread = ThreadPoolExecutor(1)
        self.queued: dict[int, Job] = {}
        self._decoding: dict[int, Future[tuple[list[ImageSpan], list[Tiles]]]] = {}
        self._tiles: dict[int, list[Tiles]] = {}
        # A prompt's answers share their images, and a chunk often ends inside one.
        self._tiles_of = functools.lru_cache(4)(lambda file, number: vision.tiles(decode(file, number)))
        self._features_of = functools.lru_cache(1)(vision.features)
        if not vision.features(vision.largest()).isfinite().all():
            raise SetupError("the vision tower gave NaN or infinity; its weights are damaged, or need a wider dtype")

    def close(self, number: int) -> None:
        self.queued.pop(number, None)
        self._tiles.pop(number, None)
        if number in self._decoding:
            self._decoding.pop(number).cancel()

    def settle(self, updates: list[Update]) -> list[Update]:
        """Ends a step: passes on the jobs that are ready, and adds to the step's updates those that failed."""
        if self._decoding and not self._scheduler.running and not updates:
            wait([next(iter(self._decoding.values()))], _IDLE_SECONDS)
        for number in [number for number, future in self._decoding.items() if future.done()]:
            job = self.queued.pop(number)
            try:
                spans, self._tiles[number] = self._decoding.pop(number).result()
                self._pass_on(number, replace(job, images=(), image_spans=tuple(spans)))
            except InvalidRequestError as error:
                updates.append(Update(number, error=error.wire()))
        for update in updates:
            if update.finish or update.error:
                self.close(update.sequence)
        room = _DECODED_AHEAD - len(self._tiles.keys() - self._scheduler.running.keys()) if self.queued else 0
        for (number, job), _ in zip(self.queued.items(), range(room), strict=False):
            if number not in self._decoding:
                self._decoding[number] = self._thread.submit(self._decode, job)
        return updates

    def features(self, step: Step) -> Tensor | None:
        """Notes in the plan which of its rows are images', and returns their embeddings."""
        plan, pieces, row = step.plan, [], 0
        for sequence, first, count in zip(step.owners, plan.positions, plan.counts, strict=True):
            for span, tiles in zip(sequence.job.image_spans, self._tiles.get(sequence.number, ()), strict=True):
                start, end = max(span.start, first), min(span.end, first + count)
                if start < end:
                    plan.image_rows.extend(range(row + start - first, row + end - first))
                    pieces.append(self._features_of(tiles)[start - span.start : end - span.start])
            row += count
        return torch.cat(pieces) if pieces else None

    def _decode(self, job: Job) -> "tuple[list[ImageSpan], list[Tiles]]":
        """A direct call to `llm` brings files and ids that nothing has checked against each other."""
        token, spans, found, end = self._vision.layout.token, [], [], 0
        for number, given in enumerate(job.images):
            file = file_of(given, number)
            tiles = self._tiles_of(file, number)
            start = next((at for at in range(end, len(job.prompt)) if job.prompt[at] == token), len(job.prompt))
            end = start + tiles.tokens
            last = number == len(job.images) - 1
            if job.prompt[start:end] != [token] * tiles.tokens or (last and token in job.prompt[end:]):
                raise InvalidRequestError(
                    f"image {number} needs the token {token} {tiles.tokens} times in a row; the prompt has it "
                    f"{job.prompt.count(token)} times for {len(job.images)} image(s)"
                )
            spans.append(ImageSpan(start, end, hashlib.sha256(file).digest()))
            found.append(tiles)
        return spans, found

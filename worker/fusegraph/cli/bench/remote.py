"""Drives any OpenAI-compatible server, through streamed completions with token-id prompts."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

import aiohttp
import uvloop
from pydantic_core import from_json

from fusegraph.cli.bench.scenarios import Job, Trace
from fusegraph.cli.bench.searches import check_beam_lengths
from fusegraph.errors import FusegraphError

T = TypeVar("T")

_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=10, sock_read=600)
_LEAST_VOCABULARY = 10_000  # the API does not tell; every real vocabulary is larger


class RemoteTarget:
    """A server at a URL, as a benchmark's target."""

    def __init__(self, url: str, model: str, key: str | None = None, vocab_size: int = _LEAST_VOCABULARY) -> None:
        self.vocab_size = vocab_size
        self._root = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        key = os.environ.get("OPENAI_API_KEY") if key is None else key
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.model, self.max_context_tokens = self.call(lambda session: self._find_model(session, model))

    def run(self, jobs: Sequence[Job], clients: int | None = None) -> list[Trace]:
        """Runs the jobs. With `clients`, that many are sent at first, and the next one whenever one ends."""

        async def send(session: aiohttp.ClientSession, job: Job) -> Trace:
            return await self.stream(session, job, Trace(sent=time.perf_counter()))

        return self._in_turn(send, jobs, clients or len(jobs))

    def search(self, prompts: Sequence[list[int]], width: int, tokens: int, clients: int) -> list[Trace]:
        """Runs beam searches through `/generate`. Each trace has one arrival."""

        async def generate(session: aiohttp.ClientSession, prompt: list[int]) -> Trace:
            body = {"input_ids": prompt, "sampling_params": {"n": width, "max_new_tokens": tokens, "ignore_eos": True}}
            sent = time.perf_counter()
            async with session.post(f"{self._root}/generate", json=body) as response:
                await _require_success(response)
                beams = from_json(await response.read())["meta_info"]["beam_results"]
            arrived = time.perf_counter()
            check_beam_lengths([len(beam["output_ids"]) for beam in beams], width, tokens)
            return Trace(sent, [arrived], width * tokens)

        return self._in_turn(generate, prompts, clients)

    def speculation(self) -> dict[str, Any] | None:
        """Always None: an event can hold several rounds, so a client cannot count them."""
        return None

    def forget_requests(self) -> None:
        """Does nothing, since each run on a server has new prompts."""

    def status(self) -> dict[str, Any] | None:
        """The server's `/status`, if it has one."""
        try:
            status = self.call(lambda session: _get(session, f"{self._root}/status"))
        except FusegraphError:
            return None
        return status if isinstance(status, dict) else None

    def _in_turn(
        self, send: Callable[[aiohttp.ClientSession, T], Awaitable[Trace]], items: Sequence[T], clients: int
    ) -> list[Trace]:
        places = asyncio.Semaphore(clients)

        async def one(session: aiohttp.ClientSession, item: T) -> Trace:
            async with places:
                return await send(session, item)

        return self.call(lambda session: asyncio.gather(*(one(session, item) for item in items)))

    def call(self, work: Callable[[aiohttp.ClientSession], Awaitable[T]]) -> T:
        """Runs `work` in an event loop of its own, and names the server in any error."""

        async def call() -> T:
            unlimited = aiohttp.TCPConnector(limit=0)
            async with aiohttp.ClientSession(connector=unlimited, timeout=_TIMEOUT, headers=self._headers) as session:
                return await work(session)

        try:
            return uvloop.run(call())
        except (aiohttp.ClientError, TimeoutError) as error:
            raise FusegraphError(f"No answer from {self._root}: {type(error).__name__}: {error}") from None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise FusegraphError(f"{self._root} does not answer in OpenAI's format ({error!r}).") from None

    async def _find_model(self, session: aiohttp.ClientSession, name: str) -> tuple[str, int | None]:
        cards = (await _get(session, f"{self._root}/v1/models"))["data"]
        card: dict[str, Any] = next((card for card in cards if card["id"] == name), {"id": name}) if name else cards[0]
        return card["id"], card.get("max_model_len")

    async def stream(self, session: aiohttp.ClientSession, job: Job, trace: Trace, with_totals: bool = False) -> Trace:
        """Sends a job, and fills in its trace as the events come."""
        body = {
            "model": job.adapter or self.model,
            "prompt": job.prompt,
            "max_tokens": job.output_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True} | ({"continuous_usage_stats": True} if with_totals else {}),
        }
        async with session.post(f"{self._root}/v1/completions", json=body) as response:
            await _require_success(response)
            async for line in response.content:
                now = time.perf_counter()
                if not line.startswith(b"data:") or (data := line[5:].strip()) == b"[DONE]":
                    continue
                chunk = from_json(data)
                if chunk.get("error"):
                    raise FusegraphError(f"{self._root} ended a stream with an error: {chunk['error']}")
                if usage := chunk.get("usage"):
                    trace.tokens = usage["completion_tokens"]
                if chunk.get("choices"):
                    trace.arrivals.append(now)
                    if with_totals:
                        if not usage:
                            raise FusegraphError(f"{self._root} ignores stream_options.continuous_usage_stats.")
                        trace.totals.append(trace.tokens)
        return trace


def peer_at(url: str, vocab_size: int = _LEAST_VOCABULARY) -> RemoteTarget:
    """The server of `--peer`. OPENAI_API_KEY is for `--url`, and another server must not see it."""
    return RemoteTarget(url, "", os.environ.get("PEER_API_KEY", ""), vocab_size)


async def _get(session: aiohttp.ClientSession, url: str) -> Any:
    async with session.get(url) as response:
        await _require_success(response)
        return await response.json(content_type=None)


async def _require_success(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        text = await response.text(errors="replace")
        raise FusegraphError(f"{response.url} answered {response.status}: {text[:500]}")

"""Keeping a request's work off the event loop, which all streams share."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

INLINE_BYTES = 2048  # less work than the hop to a thread
LARGE_BYTES = 256 * 2**10
SWITCH_SECONDS = 0.001  # that the loop waits for a thread's GIL, several times for each event of a stream

# Few threads, since each takes the GIL from the loop in turn.
_ordinary = ThreadPoolExecutor(2, "fusegraph-request")
# One at a time, since tokenizing takes hundreds of bytes for each character. Apart, so that no others wait.
_large = ThreadPoolExecutor(1, "fusegraph-large-request")


async def off_loop(size: int, work: Callable[[], T]) -> T:
    """`size` weighs the work, as so many bytes of text to tokenize."""
    if size <= INLINE_BYTES:
        return work()
    return await asyncio.get_running_loop().run_in_executor(_ordinary if size <= LARGE_BYTES else _large, work)


def parsing(size: int) -> int:
    """The weight of parsing or checking a body of this size, which is much less than that of tokenizing it."""
    return size // 32

"""The sizes that graphs are captured at. A step is padded up to the next one."""

from bisect import bisect_left
from collections.abc import Sequence

ROWS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, *range(256, 1024, 64))
TOKENS = (
    *(16, 32, 64, *range(128, 1024, 128), *range(1024, 4096, 256)),
    *(*range(4096, 8192, 1024), *range(8192, 16384, 2048), *range(16384, 65536, 4096)),
)
# Mixed steps have a graph for each of these pairs and each count of drafts, so their ladders are coarse. A padded row
# adds no token to their GEMMs.
MIXED_ROWS = (8, 64, 256)
MIXED_TOKENS = TOKENS[TOKENS.index(64) :]
MIXED_TOKENS_WITH_DRAFTS = MIXED_TOKENS[::2]
SCORED_TOKENS = (256, 1024, 4096, 16384)  # few: each is captured late, in memory kept free for it
SEARCHES = (1, 2, 4, 8, 16, 32)
WIDTHS = (4, 16, 64, 128, 256, 512, 1024, 2048)


def buckets(ladder: Sequence[int], largest: int) -> list[int]:
    """The ladder's sizes below `largest`, and then that, so that every step has a graph."""
    return [size for size in ladder if size < largest] + [largest]


def fit(sizes: Sequence[int], size: int) -> int:
    return sizes[bisect_left(sizes, size)]

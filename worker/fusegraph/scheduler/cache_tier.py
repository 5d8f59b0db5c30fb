"""A tier of the prefix cache: the pages and recurrent states that one pool of blocks holds, by their keys."""

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import NamedTuple

from fusegraph.core.cache_groups import SlidingWindow
from fusegraph.core.pool_shape import PoolShape
from fusegraph.core.step_plan import PAGE_TOKENS
from fusegraph.scheduler.blocks import Blocks
from fusegraph.scheduler.page_groups import ABSENT, PageGroups, Pages
from fusegraph.scheduler.page_pool import PagePool
from fusegraph.scheduler.recurrent_states import RecurrentStates


class CacheTier:
    """The bookkeeping of the device's pool, or of the host's."""

    def __init__(self, shape: PoolShape, blocks: int) -> None:
        self.shape, self.blocks = shape, Blocks(blocks)
        self.pages = PageGroups(shape, self.blocks)
        self.states = RecurrentStates(self.blocks)
        self.pools = [*self.pages.pools, self.states.pool]  # in the order that a `Move` goes by

    @property
    def tags(self) -> set[str]:
        """The sessions that have something of their own here."""
        return {tag for pool in self.pools for tag in pool.tags.all}

    def keys_to_resume(self, keys: list[bytes], position: int) -> list[list[bytes]]:
        """Which of a sequence's keys each of `pools` must have for it to go on from that page boundary."""
        keys = keys[: position // PAGE_TOKENS]
        paged = [keys[group.first_page(position) :] for group in self.shape.cuts]
        return [*paged, keys[-1:] if self.shape.recurrent else []]

    def forget(self, tag: str) -> None:
        """Uncache what only this tag has used."""
        for pool in self.pools:
            pool.forget(tag)

    def discard(self, keys: list[bytes]) -> None:
        for pool in self.pools:
            pool.discard(keys)


class CacheHit(NamedTuple):
    """How far a sequence's state is cached."""

    position: int  # the last page boundary at which every group has what the sequence needs to go on
    paged: int  # the same, if it needed no recurrent state
    pages: Pages  # from the first tier that has each


def furthest(tiers: Sequence[CacheTier], keys: Iterable[bytes]) -> CacheHit:
    """What these tiers together have of the pages with those keys. It stops asking for keys soon after a miss."""
    first = tiers[0]
    pools = list(zip(*(tier.pages.pools for tier in tiers), strict=True))  # for each group
    found: list[list[int]] = [[] for _ in pools]
    whole = [own for own, group in zip(found, first.shape.cuts, strict=True) if not isinstance(group, SlidingWindow)]
    unasked = iter(keys)
    keys = []
    while not any(ABSENT in own for own in whole) and (more := list(islice(unasked, len(keys) + 1))):
        keys += more
        for own, of_group in zip(found, pools, strict=True):
            own += _find(of_group, more)
    pages = Pages(found)[: min((own.index(ABSENT) for own in whole if ABSENT in own), default=len(keys))]
    position = paged = first.pages.resumable(pages, pages.count * PAGE_TOKENS)
    states = [tier.states.pool for tier in tiers]
    while first.shape.recurrent and position and ABSENT in _find(states, [keys[position // PAGE_TOKENS - 1]]):
        position = first.pages.resumable(pages, position - PAGE_TOKENS)
    return CacheHit(position, paged, pages)


def _find(pools: Iterable[PagePool], keys: list[bytes]) -> list[int]:
    """Each key's page in the first pool that has it."""
    pages = [ABSENT] * len(keys)
    for pool in pools:
        pages = [page or own or ABSENT for page, own in zip(pages, pool.find_each(keys), strict=True)]
    return pages

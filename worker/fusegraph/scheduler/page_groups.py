"""The pages of all paged cache groups. Each group has its own ids, and a sequence has a list of pages in each."""

from collections.abc import Sequence
from fractions import Fraction

from fusegraph.core.cache_groups import SlidingWindow
from fusegraph.core.pool_shape import PoolShape
from fusegraph.core.step_plan import PAGE_TOKENS, pages_for
from fusegraph.scheduler.blocks import Blocks
from fusegraph.scheduler.page_pool import PagePool, page_pool

ABSENT = 0  # in a list of pages: one that has slid out of its window, or has yet to be taken


class Pages:
    """The pages of a stretch of tokens, by position: one list for each paged group, all `count` long."""

    __slots__ = ("by_group", "count")

    def __init__(self, by_group: list[list[int]]) -> None:
        self.by_group = by_group
        self.count = len(by_group[0])

    def __getitem__(self, stretch: slice) -> "Pages":
        """A copy of those pages."""
        return Pages([pages[stretch] for pages in self.by_group])

    def extend(self, more: "Pages") -> None:
        for group, pages in enumerate(self.by_group):
            pages += more.by_group[group]
        self.count += more.count

    def pad(self, count: int) -> None:
        """Lengthen the lists to `count`, with absent pages."""
        self.extend(Pages([[ABSENT] * (count - self.count)] * len(self.by_group)))

    def absent(self, stretches: Sequence[range]) -> list[int]:
        """How many pages each group lacks in its stretch."""
        pairs = zip(self.by_group, stretches, strict=True)
        return [pages[stretch.start : stretch.stop].count(ABSENT) for pages, stretch in pairs]

    def present(self) -> list[list[int]]:
        return [list(filter(None, pages)) for pages in self.by_group]


class PageGroups:
    """A `PagePool` for each paged group, used together. They take their blocks from the same `Blocks`."""

    def __init__(self, shape: PoolShape, blocks: Blocks) -> None:
        self.groups = tuple(shape.cuts)
        self.pools = [page_pool(blocks, cut) for cut in shape.cuts.values()]
        self._blocks = blocks
        self._windows = [(index, group) for index, group in enumerate(self.groups) if isinstance(group, SlidingWindow)]

    @property
    def free_blocks(self) -> Fraction:
        """The free room, in blocks. It counts what is cached, and the pages that nobody holds in a block in use."""
        return sum((Fraction(pool.spare, pool.cut.pages) for pool in self.pools), Fraction(self._blocks.free))

    def none(self) -> Pages:
        return Pages([[] for _ in self.pools])

    def blocks_short(self, counts: Sequence[int], holding: Pages | None = None) -> int:
        """How many blocks are lacking to hold those cached pages, and then take so many in each group. It is
        negative if there are blocks to spare."""
        if holding is None:
            return sum(map(PagePool.blocks_needed, self.pools, counts)) - self._blocks.free
        return sum(map(PagePool.blocks_needed, self.pools, counts, holding.present())) - self._blocks.free

    def blocks_of(self, pages: Pages) -> int:
        """The blocks that these pages would fill."""
        return sum(pool.cut.blocks_for(len(own)) for pool, own in zip(self.pools, pages.present(), strict=True))

    def take(self, count: int) -> Pages:
        """So many new pages in each group."""
        return Pages(self._take([count] * len(self.pools)))

    def fill(self, pages: Pages, stretches: Sequence[range]) -> None:
        """Take a new page for each that is absent in its group's stretch."""
        for own, stretch, taken in zip(pages.by_group, stretches, self._take(pages.absent(stretches)), strict=True):
            new, part = iter(taken), slice(stretch.start, stretch.stop)
            own[part] = [next(new) if page == ABSENT else page for page in own[part]]

    def fill_for_load(self, pages: Pages, position: int) -> None:
        """Make these the pages that a sequence needs from `position` on: release the others, and take what lacks."""
        stretches = [range(group.first_page(position), pages.count) for group in self.groups]
        for pool, own, stretch in zip(self.pools, pages.by_group, stretches, strict=True):
            pool.release([page for page in own[: stretch.start] if page != ABSENT])
            own[: stretch.start] = [ABSENT] * stretch.start
        self.fill(pages, stretches)

    def slide(self, pages: Pages, position: int) -> None:
        """Release the pages that lie before the windows of the tokens from `position` on."""
        for index, group in self._windows:
            own, end = pages.by_group[index], min(group.first_page(position), pages.count)
            first = end
            while first and own[first - 1] != ABSENT:
                first -= 1
            if first < end:
                self.pools[index].release(own[first:end])
                own[first:end] = [ABSENT] * (end - first)

    def resumable(self, pages: Pages, position: int) -> int:
        """`position` if these pages have its windows, or else the last page boundary before it where they do."""
        while True:
            lacking = []
            for index, group in self._windows:
                first = group.first_page(position)
                if ABSENT in (window := pages.by_group[index][first : pages_for(position)]):
                    lacking.append(first + window.index(ABSENT))
            if not lacking:
                return position
            position = min(lacking) * PAGE_TOKENS

    def before(self, pages: Pages, position: int) -> Pages:
        """Those of the pages that a sequence needs to go on from `position`."""
        needed = pages[: pages_for(position)]
        for index, group in self._windows:
            first = group.first_page(position)
            needed.by_group[index][:first] = [ABSENT] * first
        return needed

    def reuse(self, pages: Pages, tag: str | None) -> None:
        for pool, own in zip(self.pools, pages.present(), strict=True):
            pool.reuse(own, tag)

    def hold(self, pages: Pages) -> None:
        for pool, own in zip(self.pools, pages.present(), strict=True):
            pool.hold(own)

    def release(self, pages: Pages) -> None:
        for pool, own in zip(self.pools, pages.present(), strict=True):
            pool.release(own)

    def publish(self, pages: Pages, first: int, keys: list[bytes], tag: str | None) -> None:
        """Offer the pages from `first` on to others, one for each key."""
        for pool, own in zip(self.pools, pages.by_group, strict=True):
            for index, key in enumerate(keys, first):
                if own[index] != ABSENT:
                    pool.publish(own[index], key, tag)

    def _take(self, counts: Sequence[int]) -> list[list[int]]:
        promised = sum(map(PagePool.blocks_needed, self.pools, counts))
        assert promised <= self._blocks.free
        return [pool.take(count, promised) for pool, count in zip(self.pools, counts, strict=True)]

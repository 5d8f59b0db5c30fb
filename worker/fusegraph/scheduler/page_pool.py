"""One cache group's pages, and the keys under which sequences share those that are full."""

from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from hashlib import blake2b

from fusegraph.core.pool_shape import Cut
from fusegraph.scheduler.blocks import Blocks
from fusegraph.scheduler.tags import Tags


def page_key(previous: bytes, tokens: Sequence[int]) -> bytes:
    """Names a page by its tokens and by `previous`: the key of the page before it, or else the cache scope.

    A collision would show one user another's context, so the hash is a cryptographic one.
    """
    return blake2b(previous + array("i", tokens).tobytes(), digest_size=16).digest()


class PagePool:
    """Cuts blocks into pages, and hands those out. A published page that nobody holds stays cached until its room is
    needed.

    A block is in use while any of its pages is held. Its other pages are then spare: only this group can take them.
    """

    def __init__(self, blocks: Blocks, cut: Cut) -> None:
        self.cut = cut
        self._blocks = blocks
        self._holders: dict[int, int] = {}  # by page
        self._in_use: dict[int, int] = {}  # for each such block, how many of its pages are held
        self._spare_blank: dict[int, None] = {}
        self._spare_cached: OrderedDict[int, None] = OrderedDict()  # the least recently used first
        self._unfilled = 0  # the last block that went out of use with both cached and blank pages, while it is so
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        self.tags = Tags()
        self.drafted: set[int] = set()  # the pages that a draft model has filled too; see `scheduler.catch_up`

    @property
    def held(self) -> int:
        return len(self._holders)

    @property
    def spare(self) -> int:
        return len(self._spare_blank) + len(self._spare_cached)

    def blocks_needed(self, count: int, holding: Sequence[int] = ()) -> int:
        """How many more blocks must be in use to hold those cached pages, and then take `count` new ones."""
        if not holding:
            return max(self.cut.blocks_for(self.held + count) - len(self._in_use), 0)
        unheld = [page for page in holding if page not in self._holders]
        reopened = {page // self.cut.stride for page in unheld}.difference(self._in_use)
        return max(len(reopened), self.cut.blocks_for(self.held + len(unheld) + count) - len(self._in_use))

    def take(self, count: int, promised: int = 0) -> list[int]:
        """New pages. It takes more blocks than it must only while more than the `promised` ones are free."""
        taken = []
        for _ in range(count):
            if not self._spare_blank:
                self._make_blank(promised)
            page, _ = self._spare_blank.popitem()
            self._holders[page] = 1
            self._in_use[page // self.cut.stride] += 1
            taken.append(page)
        self.drafted.difference_update(taken)
        return sorted(taken)  # runs of adjacent pages travel as one piece

    def find(self, key: bytes) -> int | None:
        return self._by_key.get(key)

    def find_each(self, keys: list[bytes]) -> Iterable[int | None]:
        return map(self._by_key.get, keys)

    def reuse(self, pages: list[int], tag: str | None) -> None:
        """Hold cached pages for a request with this tag."""
        self.hold(pages)
        self.tags.all_used(pages, tag)

    def hold(self, pages: list[int]) -> None:
        for page in pages:
            if page not in self._holders:
                if (block := page // self.cut.stride) not in self._in_use:
                    self._reopen(block)
                del self._spare_cached[page]
                self._in_use[block] += 1
            self._holders[page] = self._holders.get(page, 0) + 1

    def publish(self, page: int, key: bytes, tag: str | None = None) -> None:
        """Offer a full page to others. It is never written again."""
        if key in self._by_key:
            self.tags.used(self._by_key[key], tag)
        else:
            self._by_key[key] = page
            self._keys[page] = key
            self.tags.written(page, tag)

    def forget(self, tag: str) -> None:
        """Take the pages that only this tag has used out of the cache."""
        for page in self.tags.remove(tag):
            self._uncache(page)

    def discard(self, keys: Iterable[bytes]) -> None:
        """Take the pages with these keys out of the cache. Whoever holds one keeps it."""
        for key in keys:
            if (page := self._by_key.get(key)) is not None:
                self.tags.clear(page)
                self._uncache(page)

    def release(self, pages: list[int]) -> None:
        # Last first, so that a sequence's end is evicted before the start that it is useless without.
        for page in reversed(pages):
            if others := self._holders.pop(page) - 1:
                self._holders[page] = others
                continue
            self._add_spare(page)
            block = page // self.cut.stride
            self._in_use[block] -= 1
            if self._in_use[block] == 0:
                self._close(block)

    def _make_blank(self, promised: int) -> None:
        """Evict a spare page, or take another block.

        The oldest block holds older state than the spare pages do. But if this group always took that, its held pages
        would spread over all blocks, and leave none to the others. So it takes from whichever has more room.
        """
        if self._spare_cached and len(self._spare_cached) >= (self._blocks.free - promised) * self.cut.pages:
            page = next(iter(self._spare_cached))
            self.tags.clear(page)
            self._uncache(page)
        elif self._unfilled:  # or each short request would leave a block nearly empty
            self._reopen(self._unfilled)
        else:
            self._open(*self._blocks.take(1))

    def _reopen(self, block: int) -> None:
        self._blocks.take_cached(block)
        self._no_longer_cached(block)
        self._open(block)

    def _no_longer_cached(self, block: int) -> None:
        if block == self._unfilled:
            self._unfilled = 0

    def _open(self, block: int) -> None:
        self._in_use[block] = 0
        for page in reversed(self.cut.pages_of(block)):
            self._add_spare(page)

    def _close(self, block: int) -> None:
        del self._in_use[block]
        cached = 0
        for page in self.cut.pages_of(block):
            if page in self._keys:
                del self._spare_cached[page]
                cached += 1
            else:
                del self._spare_blank[page]
        if cached == 0:
            self._blocks.give_back(block)
            return
        self._blocks.keep_cached(block, self._evict)
        if cached < self.cut.pages:
            self._unfilled = block

    def _add_spare(self, page: int) -> None:
        (self._spare_cached if page in self._keys else self._spare_blank)[page] = None

    def _uncache(self, page: int) -> None:
        del self._by_key[self._keys.pop(page)]
        if page in self._spare_cached:
            del self._spare_cached[page]
            self._add_spare(page)
        block = page // self.cut.stride
        if block not in self._in_use and self._keys.keys().isdisjoint(self.cut.pages_of(block)):
            self._no_longer_cached(block)
            self._blocks.give_back(block)

    def _evict(self, block: int) -> None:
        self._no_longer_cached(block)
        for page in self.cut.pages_of(block):
            if page in self._keys:
                del self._by_key[self._keys.pop(page)]
                self.tags.clear(page)


class WholeBlockPool(PagePool):
    """A `PagePool` whose pages are whole blocks, as in a dense model. With no spare pages to track, it takes and
    releases a long prompt's pages about twice as fast."""

    def __init__(self, blocks: Blocks) -> None:
        super().__init__(blocks, Cut())
        self._in_use = self._holders

    def take(self, count: int, promised: int = 0) -> list[int]:
        taken = self._blocks.take(count)
        self._holders.update(dict.fromkeys(taken, 1))
        self.drafted.difference_update(taken)
        return sorted(taken)

    def hold(self, pages: list[int]) -> None:
        for page in pages:
            if page not in self._holders:
                self._blocks.take_cached(page)
            self._holders[page] = self._holders.get(page, 0) + 1

    def release(self, pages: list[int]) -> None:
        evict = self._evict
        for page in reversed(pages):
            if others := self._holders.pop(page) - 1:
                self._holders[page] = others
            elif page in self._keys:
                self._blocks.keep_cached(page, evict)
            else:
                self._blocks.give_back(page)

    def _evict(self, block: int) -> None:
        del self._by_key[self._keys.pop(block)]
        self.tags.clear(block)


def page_pool(blocks: Blocks, cut: Cut) -> PagePool:
    return WholeBlockPool(blocks) if cut == Cut() else PagePool(blocks, cut)

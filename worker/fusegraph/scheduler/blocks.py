"""The blocks of the cache pool, which all cache groups take from."""

from collections import OrderedDict
from collections.abc import Callable


class Blocks:
    """Hands out the blocks 1 to `total`. One that holds only cached state stays with its group until it is needed."""

    def __init__(self, total: int) -> None:
        self.total = total
        self.generations = [0] * (total + 1)  # how often each was handed out
        self._blank = list(range(total, 0, -1))
        # With the function that takes each one's contents out of the cache. The least recently used is first.
        self._cached: OrderedDict[int, Callable[[int], None]] = OrderedDict()

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._cached)

    @property
    def blank(self) -> int:
        return len(self._blank)

    def take(self, count: int) -> list[int]:
        """Blank blocks while there are any, and then the least recently used."""
        kept = max(len(self._blank) - count, 0)
        taken, self._blank[kept:] = self._blank[kept:], []
        for _ in range(count - len(taken)):
            block, evict = self._cached.popitem(last=False)
            evict(block)
            taken.append(block)
        for block in taken:
            self.generations[block] += 1
        return taken

    def keep_cached(self, block: int, evict: Callable[[int], None]) -> None:
        """Nobody holds anything in the block. `evict` is called before it is handed out again."""
        self._cached[block] = evict

    def take_cached(self, block: int) -> None:
        """The block's group needs it again, with its contents."""
        del self._cached[block]

    def give_back(self, block: int) -> None:
        self._cached.pop(block, None)
        self._blank.append(block)

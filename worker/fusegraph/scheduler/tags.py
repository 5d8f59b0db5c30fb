"""Which cached pages only sessions have used, so that deleting a session can take its own out of the cache."""

MAX_TAGS = 8  # a page that more sessions have used is a common start, such as a system prompt, and stays cached


class Tags:
    """The sessions that have used each cached page. A page that a request without a session has used has no tags."""

    def __init__(self) -> None:
        self._tags: dict[int, set[str]] = {}
        self._pages: dict[str, set[int]] = {}

    @property
    def all(self) -> list[str]:
        return list(self._pages)

    def written(self, page: int, tag: str | None) -> None:
        """The page has entered the cache."""
        if tag is not None:
            self._tags[page] = set()
            self.used(page, tag)

    def used(self, page: int, tag: str | None) -> None:
        """A request has read the page, or computed the same again."""
        if (tags := self._tags.get(page)) is None or tag in tags:
            return
        if tag is None or len(tags) == MAX_TAGS:
            self.clear(page)
        else:
            tags.add(tag)
            self._pages.setdefault(tag, set()).add(page)

    def all_used(self, pages: list[int], tag: str | None) -> None:
        for page in filter(self._tags.__contains__, pages):
            self.used(page, tag)

    def clear(self, page: int) -> None:
        for tag in self._tags.pop(page, ()):
            self._pages[tag].remove(page)
            if not self._pages[tag]:
                del self._pages[tag]

    def remove(self, tag: str) -> list[int]:
        """Take a tag off its pages, and return those that had no other."""
        pages = self._pages.pop(tag, set())
        for page in pages:
            self._tags[page].remove(tag)
        orphans = [page for page in pages if not self._tags[page]]
        for page in orphans:
            del self._tags[page]
        return orphans

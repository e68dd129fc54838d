"""A pool of KV cache pages with a prefix cache: full pages are keyed by a hash, so equal prefixes share them."""

from collections import Counter, OrderedDict
from collections.abc import Iterable


class PagePool:
    """Reference-counted pages. A released page stays in the prefix cache until it is evicted, in LRU order."""

    def __init__(self, pages: int) -> None:
        self.size = pages
        # A stack: pages are reused before new ones are touched, which keeps a CPU cache's resident memory low.
        self._blank = list(reversed(range(pages)))
        self._kept: OrderedDict[int, None] = OrderedDict()
        self._holders: Counter[int] = Counter()
        self._pages: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._kept)

    @property
    def cached(self) -> int:
        """The free pages that the prefix cache would lose if they were taken."""
        return len(self._kept)

    def __contains__(self, key: bytes) -> bool:
        return key in self._pages

    def take(self) -> int:
        """Return a page to write to."""
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._kept.popitem(last=False)
            del self._pages[self._keys.pop(page)]
        self._holders[page] = 1
        return page

    def share(self, key: bytes) -> int:
        page = self._pages[key]
        self._kept.pop(page, None)
        self._holders[page] += 1
        return page

    def publish(self, page: int, key: bytes) -> None:
        """Add a full page to the prefix cache. It is never written to again."""
        if self._pages.setdefault(key, page) == page:
            self._keys[page] = key

    def forget(self, key: bytes) -> None:
        if (page := self._pages.pop(key, None)) is not None:
            del self._keys[page]
            if page in self._kept:
                del self._kept[page]
                self._blank.append(page)

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                if page in self._keys:
                    self._kept[page] = None
                else:
                    self._blank.append(page)

"""Differences between two texts, as `patch` and `git apply` read them."""

import bisect
import difflib
import re
from collections import Counter
from collections.abc import Iterator, Sequence

Span = tuple[int, int, int, int]
"""A start and an end in the old sequence, then a start and an end in the new one."""

_SMALL = 40_000  # pairs of items, up to which difflib's quadratic time does not matter


def lines_of(text: str) -> list[str]:
    """The lines, with their ends. Unlike `splitlines`, it does not split at a form feed."""
    return re.findall(r"[^\n]*\n|[^\n]+", text)


def unified(before: str, after: str, name: str, old: str = "", new: str = "") -> str:
    """A unified diff of the file `name`. `old` and `new` replace the names in its heading."""
    a, b, lines = lines_of(before), lines_of(after), []
    for group in _Matcher(a, b).get_grouped_opcodes(3) if a != b else ():
        first, last = group[0], group[-1]
        lines.append(f"@@ -{_range(first[1], last[2])} +{_range(first[3], last[4])} @@\n")
        for kind, i1, i2, j1, j2 in group:
            if kind == "equal":
                lines += (f" {line}" for line in a[i1:i2])
            else:
                lines += [*(f"-{line}" for line in a[i1:i2]), *(f"+{line}" for line in b[j1:j2])]
    ended = (e if e.endswith("\n") else f"{e}\n\\ No newline at end of file\n" for e in lines)
    heading = f"--- {old or f'a/{name}'}\n+++ {new or f'b/{name}'}\n"
    return heading + "".join(ended) if lines else ""


def differences(old: Sequence[str], new: Sequence[str]) -> list[Span]:
    """The spans in which two sequences differ. It takes about linear time."""
    return [each[1:] for each in _Matcher(old, new).get_opcodes() if each[0] != "equal"]


def _range(start: int, end: int) -> str:
    return str(end) if end - start == 1 else f"{start + (end > start)},{end - start}"


class _Matcher(difflib.SequenceMatcher[str]):
    """Anchors on the items that each side has once, and leaves the gaps to difflib."""

    def __init__(self, old: Sequence[str], new: Sequence[str]) -> None:
        super().__init__()
        self._old, self._new = old, new

    def get_matching_blocks(self) -> list[difflib.Match]:
        pairs: list[tuple[int, int]] = []
        waiting = [(0, len(self._old), 0, len(self._new))]
        while waiting:
            waiting += self._match(*waiting.pop(), pairs)
        blocks: list[list[int]] = []
        for i, j in sorted(pairs):
            if blocks and i - blocks[-1][0] == j - blocks[-1][1] == blocks[-1][2]:
                blocks[-1][2] += 1
            else:
                blocks.append([i, j, 1])
        return [difflib.Match(*each) for each in (*blocks, (len(self._old), len(self._new), 0))]

    def _match(
        self, i1: int, i2: int, j1: int, j2: int, pairs: list[tuple[int, int]]
    ) -> Iterator[Span]:
        """Add the span's matching items to `pairs`, and yield the gaps that are left."""
        old, new = self._old, self._new
        while i1 < i2 and j1 < j2 and old[i1] == new[j1]:
            pairs.append((i1, j1))
            i1, j1 = i1 + 1, j1 + 1
        while i1 < i2 and j1 < j2 and old[i2 - 1] == new[j2 - 1]:
            i2, j2 = i2 - 1, j2 - 1
            pairs.append((i2, j2))
        a, b = old[i1:i2], new[j1:j2]
        if len(a) * len(b) <= _SMALL:
            blocks = difflib.SequenceMatcher(None, a, b, False).get_matching_blocks()
            pairs += ((i1 + i + n, j1 + j + n) for i, j, size in blocks for n in range(size))
        elif anchors := [(i1 + i, j1 + j) for i, j in _anchors(a, b)]:
            pairs += anchors
            for i, j in (*anchors, (i2, j2)):
                if i > i1 and j > j1:
                    yield i1, i, j1, j
                i1, j1 = i + 1, j + 1
        else:
            pairs += ((i1 + n, j1 + n) for n in range(min(len(a), len(b))) if a[n] == b[n])


def _anchors(a: Sequence[str], b: Sequence[str]) -> list[tuple[int, int]]:
    """The longest run of unique items that are in the same order on both sides."""
    in_a, in_b, places = Counter(a), Counter(b), {item: j for j, item in enumerate(b)}
    ends: list[int] = []
    chains: list[tuple] = []
    for i, item in enumerate(a):
        if in_a[item] == in_b[item] == 1:
            at = bisect.bisect(ends, j := places[item])
            ends[at : at + 1], chains[at : at + 1] = [j], [(i, j, chains[at - 1] if at else ())]
    found, chain = [], chains[-1] if chains else ()
    while chain:
        found.append(chain[:2])
        chain = chain[2]
    return found[::-1]

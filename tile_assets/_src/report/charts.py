"""The dataset's three bar charts, as SVG. A plotting library would add a second to every step."""

import base64
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from html import escape
from itertools import pairwise

_CONFIG_BINS = (0, 1, 5, 20, 100, 500, 2000, 10_000)
_WIDTH, _ROW, _LETTER, _LONGEST_NAME = 380, 20, 7, 28


@dataclass(frozen=True)
class Chart:
    title: str
    bars: Mapping[str, int]

    def svg(self) -> str:
        height, longest = _ROW * len(self.bars) + 36, max(self.bars.values(), default=0) or 1
        left = 16 + _LETTER * min(max(map(len, self.bars), default=0), _LONGEST_NAME)
        room, marks = _WIDTH - left - 75, []
        for row, (name, count) in enumerate(self.bars.items()):
            y, length = 30 + row * _ROW, max(room * count / longest, bool(count))
            marks.append(
                f'<text x="{left - 8}" y="{y + 12}" text-anchor="end">'
                f"{escape(name[:_LONGEST_NAME])}</text>"
                f'<rect x="{left}" y="{y}" width="{length:.1f}" height="16" fill="#4f6bed"/>'
                f'<text x="{left + length + 6:.1f}" y="{y + 12}">{count:,}</text>'
            )
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" '
            f'viewBox="0 0 {_WIDTH} {height}" font-family="sans-serif" font-size="12" fill="#222" '
            f'role="img"><rect width="100%" height="100%" fill="#fff"/>'
            f'<text x="8" y="18" font-weight="bold">{escape(self.title)}</text>'
            f"{''.join(marks)}</svg>"
        )


def markdown_image(svg: str) -> str:
    return f"![plot](data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()})"


def label_chart(tally: Mapping[str, int]) -> Chart:
    """Make a histogram of labels. `tally` has a count for each bin's lower edge, in order."""
    names = [f"{low} to {high}" for low, high in pairwise(tally)]
    names += [f"{low} and over" for low in list(tally)[-1:]]
    return Chart("Training rows by label", dict(zip(names, tally.values(), strict=True)))


def config_chart(counts: Iterable[int]) -> Chart:
    names = ["none", *(f"{low:,} to {high - 1:,}" for low, high in pairwise(_CONFIG_BINS[1:]))]
    names.append(f"{_CONFIG_BINS[-1]:,} and over")
    tally = Counter(bisect_right(_CONFIG_BINS, count) - 1 for count in counts)
    return Chart("Files by number of configs", {name: tally[at] for at, name in enumerate(names)})


def opcode_chart(tally: Mapping[str, int]) -> Chart:
    return Chart("Nodes of the commonest opcodes", dict(Counter(tally).most_common(12)))

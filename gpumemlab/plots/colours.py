"""One colour for each thing, everywhere. The first nine are Okabe and Ito's colour-blind-safe set."""

from collections.abc import Iterable
from itertools import cycle

BLUE = "#0072b2"
ORANGE = "#e69f00"
GREEN = "#009e73"
PINK = "#cc79a7"
RED = "#d55e00"
SKY = "#56b4e9"
YELLOW = "#f0e442"
GREY = "#8c8c8c"
INK = "#222222"
INDIGO = "#332288"
WINE = "#882255"
OLIVE = "#999933"
PALE = "#e8e8e8"

SERIES = [BLUE, ORANGE, GREEN, PINK, RED, SKY, INK, GREY, YELLOW]
ALLOCATED = BLUE
STRANDED = ORANGE

ALLOCATOR_COLOURS = {
    "malloc": BLUE,
    "managed": RED,
    "async": GREEN,
    "async-retained": OLIVE,
    "pinned": PINK,
    "cupy-pool": ORANGE,
    "torch": SKY,
    "torch-expandable": INDIGO,
    "rmm-pool": WINE,
}
BESIDE_ALLOCATORS = [INK, "#44aa99", GREY, "#ddcc77", "#aa4499", "#117733"]  # the colours that none of them has


def colours_for(names: Iterable[str]) -> dict[str, str]:
    """A colour for each name. Our allocators keep their own; any other name takes a spare one."""
    names = dict.fromkeys(names)
    spare = cycle(SERIES if ALLOCATOR_COLOURS.keys().isdisjoint(names) else BESIDE_ALLOCATORS)
    return {name: ALLOCATOR_COLOURS.get(name) or next(spare) for name in names}

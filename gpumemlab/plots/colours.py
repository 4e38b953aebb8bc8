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
TEAL = "#44aa99"
PALE = "#e8e8e8"

SERIES = [BLUE, ORANGE, GREEN, PINK, RED, SKY, INK, GREY, YELLOW]
ALLOCATED, STRANDED, RETURNED = BLUE, ORANGE, PALE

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


def colours_for(names: Iterable[str]) -> dict[str, str]:
    """A colour for each name. Our allocators keep their own; any other name takes one that none of them has here."""
    names = list(dict.fromkeys(names))
    taken = {ALLOCATOR_COLOURS.get(name) for name in names}
    has_allocators = not ALLOCATOR_COLOURS.keys().isdisjoint(names)
    choices = [INK, TEAL, GREY, *SERIES] if has_allocators else SERIES
    spare = cycle(colour for colour in dict.fromkeys(choices) if colour not in taken)
    return {name: ALLOCATOR_COLOURS.get(name) or next(spare) for name in names}

"""One colour for each thing, everywhere (Okabe and Ito's colour-blind-safe set)."""

BLUE = "#0072b2"
ORANGE = "#e69f00"
GREEN = "#009e73"
PINK = "#cc79a7"
RED = "#d55e00"
SKY = "#56b4e9"
YELLOW = "#f0e442"
GREY = "#8c8c8c"
PALE = "#e8e8e8"
INK = "#222222"

SERIES = [BLUE, ORANGE, GREEN, PINK, RED, SKY, INK, GREY, YELLOW]
LIVE, STRANDED, RETURNED = BLUE, ORANGE, PALE

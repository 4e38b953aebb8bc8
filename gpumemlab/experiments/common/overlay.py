from ..overlay import MAX_RUNS as MAX_RUNS
from ..overlay import overlay as overlay

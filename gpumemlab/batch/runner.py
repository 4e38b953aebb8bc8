from ..report.running import run as run

from ..report.running import sweep as sweep

"""Recording what a program allocates: `trace` for a whole command, and `record` for a block of Python."""

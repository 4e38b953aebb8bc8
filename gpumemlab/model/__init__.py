"""Allocator rules and what follows from them. No CuPy and no plotting."""

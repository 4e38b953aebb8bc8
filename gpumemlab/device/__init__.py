"""The GPU handle, the worker processes behind it, the allocators, and the measuring steps."""

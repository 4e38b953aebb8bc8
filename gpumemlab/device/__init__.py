"""The Device interface, its two implementations, and the worker processes that use them."""

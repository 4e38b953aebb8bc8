"""The measuring steps that experiments and users share, and the `gpu` handle."""

"""The measuring steps that experiments and predictions share, written on the handle."""

"""The public functions: they tie measurements and advice to the views and the store."""

"""Tools that work in the caller's own process."""

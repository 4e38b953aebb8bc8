"""The cause of an out-of-memory error."""

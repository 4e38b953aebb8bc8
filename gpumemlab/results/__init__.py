"""Results and profiles on disk."""

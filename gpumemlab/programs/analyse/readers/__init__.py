"""Snapshots and traces on disk."""

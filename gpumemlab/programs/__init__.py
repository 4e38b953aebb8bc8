"""Answers about the user's own program."""

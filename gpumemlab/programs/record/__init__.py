"""Tracing an unchanged CUDA program."""

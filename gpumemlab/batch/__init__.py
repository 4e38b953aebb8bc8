"""Notebooks run headless: the runner, sweeps and reports."""

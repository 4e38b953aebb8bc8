"""Plots, HTML and widgets."""

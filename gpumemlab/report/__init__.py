"""Stored results as a site, as curves and in comparisons."""

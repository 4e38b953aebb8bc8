"""Headless runs: papermill, Dask and the HTML site."""

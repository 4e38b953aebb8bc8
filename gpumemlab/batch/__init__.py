"""Notebooks in, results out: papermill runs each one, on this machine or on a Dask cluster."""

"""The largest batch size that fits."""

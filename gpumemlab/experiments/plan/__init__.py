"""The largest n whose buffers fit."""

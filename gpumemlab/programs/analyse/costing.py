from .answer import cost  # noqa: F401  OLD NAME

from .prediction import REFERENCE  # noqa: F401  OLD NAME

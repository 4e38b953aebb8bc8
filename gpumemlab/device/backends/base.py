from . import SHARED_FRACTION, Backend  # noqa: F401

from .profiles import overhead, require_one_budget  # noqa: F401

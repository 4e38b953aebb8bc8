"""How the findings of a sweep move with what it varied."""

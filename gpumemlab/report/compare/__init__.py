"""`gpumemlab compare`: what moved between two runs, profiles or fleets."""

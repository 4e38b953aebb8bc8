"""Plot style, text tables and the Jinja templates."""

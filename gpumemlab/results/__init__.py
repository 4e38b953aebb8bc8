"""Results, profiles and the user's input files on disk."""

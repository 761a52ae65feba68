"""Commands that start many runs."""

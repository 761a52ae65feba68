"""A run from the outside: its supervisor, folder, screen and W&B run."""

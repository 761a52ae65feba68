"""The copy of a run at an fsspec URL."""

"""Commands that write into the project's source: `new` and `update`."""

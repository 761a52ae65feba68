"""Pass on what the user's code logs besides numbers, for the report."""

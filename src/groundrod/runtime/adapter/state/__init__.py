"""What the user's objects hold, and what the ranks' batches do to it."""

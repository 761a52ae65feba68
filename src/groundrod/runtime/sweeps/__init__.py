"""Run a W&B sweep file on this machine, with no account."""

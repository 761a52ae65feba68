"""`replay`: one step of a run again, in one ordinary process."""

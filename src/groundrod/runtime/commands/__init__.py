"""What each command does with its options: it calls, and prints.

Each imports what it needs itself, so that --help and `train` never load torch here.
"""

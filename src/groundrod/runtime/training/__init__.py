"""The processes that train. run.py tells their story from start to end."""

"""What is made of a run: its report, the list of runs, predictions and exports."""

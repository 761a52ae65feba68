"""What people read about runs: report.html and the list of runs."""

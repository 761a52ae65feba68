"""One package per task: plain Lightning modules, named by the files in configs/."""

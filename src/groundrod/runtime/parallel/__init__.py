"""What runs inside each training process: strategies, loaders and seeds."""

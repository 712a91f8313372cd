"""What all host code shares: arrays, dtypes, argument checks, files and the window."""

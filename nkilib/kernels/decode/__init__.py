"""The schedule for a few new tokens of many sequences. Start at `layer`."""

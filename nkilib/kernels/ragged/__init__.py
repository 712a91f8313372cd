"""The ragged schedule: packed tokens of many sequences, in work items that the host planned."""

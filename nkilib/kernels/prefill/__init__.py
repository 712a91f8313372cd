"""The schedule for many new tokens: tiles of 128 flow through a pipeline. Start at `layer`."""

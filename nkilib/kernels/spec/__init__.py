"""What a call means: its geometry and window, head layout, variant, and argument checks."""

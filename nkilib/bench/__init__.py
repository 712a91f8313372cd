"""The benchmark behind ``nkilib bench``. A new figure is one more row in ``rows.SECTIONS``."""

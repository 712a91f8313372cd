"""The benchmark behind ``nkilib bench``. A new figure is one more entry in ``rows.ROWS``."""

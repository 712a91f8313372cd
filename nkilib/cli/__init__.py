"""The ``nkilib`` command: one module per sub-command, listed in ``main.COMMANDS``."""

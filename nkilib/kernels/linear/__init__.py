"""What a streamed projection is made of: its operands' ways into SBUF, and its results' way out."""

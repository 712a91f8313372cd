"""The paged KV cache: its layout, block tables, gathers and scatters, and prefill's KV scratch."""

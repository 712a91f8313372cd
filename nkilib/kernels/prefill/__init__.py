"""The stages that only prefill needs."""

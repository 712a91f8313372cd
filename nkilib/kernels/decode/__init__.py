"""The stages that only decode needs."""

"""The public interface: its reference pages, and the record that holds it to the last release."""

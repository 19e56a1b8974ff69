"""The suite of matrix products."""

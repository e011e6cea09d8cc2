"""The public functions: a docstring, checks, and one call down."""

"""The operations on checked arrays, with their derivative rules."""

"""Checks and types that every layer uses."""

"""Short programs on real data. Run one with `python -m examples.NAME`."""

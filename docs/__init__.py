"""The scripts that generate and run parts of the manual."""

"""Runs the IR on NumPy, as the front end wrote it. This is the meaning that every other target must match."""

"""Rewrites of the array IR, from what the front end wrote to waves of tasks."""

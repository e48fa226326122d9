"""The steps of a fit with absorbed effects: see `steps.py`."""

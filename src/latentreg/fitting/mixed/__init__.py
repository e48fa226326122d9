"""Fitting random effects: their structure, a start, the search, and what a few groups require."""

"""Scoring of prediction files, statistics and reports. Imports no model library."""

"""Runs over many questions, and what is reported of them."""

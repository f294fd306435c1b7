"""Benchmarks, question tables and built datasets. Reading them imports no model library."""

"""Parsers that turn a document into a list of blocks."""

"""The processor and the reader's prompts. This package holds no weights."""

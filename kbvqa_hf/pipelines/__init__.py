"""The `kb-vqa` pipeline and its input formats."""

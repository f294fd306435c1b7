"""Document loading, passage retrieval and few-shot example selection."""

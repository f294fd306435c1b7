"""Fine-tuning a reader. Rows become examples, then tokens, then packed micro-batches for `KBVQATrainer`."""

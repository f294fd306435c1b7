"""Publishing on the Hub. `model`, `dataset` and `spaces` build a `Repository`, which `hub` or `dry_run` writes."""

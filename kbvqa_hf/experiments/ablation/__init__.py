"""`kbvqa ablate`: parse the file (`config`), resolve `variants`, extract contexts (`builds`), `run`, `results`."""

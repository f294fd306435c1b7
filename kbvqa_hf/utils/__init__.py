"""Images, tables, files, caches, devices and other helpers with no VQA logic."""

"""The web demo: a Gradio page and an HTTP endpoint over one pipeline."""

LOOPBACK_HOST = "127.0.0.1"
DEFAULT_MAX_UPLOAD_MB = 30

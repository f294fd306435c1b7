"""Vision models: captioners, detectors, OCR and image-text encoders."""

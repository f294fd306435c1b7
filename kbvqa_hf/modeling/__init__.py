"""From contexts to ranked answers: loading, readers, routing, ranking, calibration and training."""

"""Plants from logs, by the prediction-error method."""

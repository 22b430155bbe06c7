"""One /predict request with a context: parse it, select the target region, predict and serialize."""

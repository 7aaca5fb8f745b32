"""The `repaired` exporter: the repairs, and the machinery that applies them."""

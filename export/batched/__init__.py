"""Batched export, which shares the fixed cost of the dynamo exporter among many modules."""

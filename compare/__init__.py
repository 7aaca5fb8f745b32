"""Runtimes, precision rules and verdicts for ONNX models. This package never imports torch."""

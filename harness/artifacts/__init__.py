"""Export directories in ONNX's backend test layout. Reading one needs no torch and runs no code."""

"""The types and utilities that all other layers use: results, targets, settings, errors, files."""

"""Reports of a run: terminal output, and the file formats in `reporting.formats`."""

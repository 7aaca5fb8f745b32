"""Worker processes and their scheduling, so that a crash or a hang affects only one case."""

"""The `explain` command's root cause analysis, input shrinking and reproducer scripts."""

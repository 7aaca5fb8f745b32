"""`opparity scan`: verifies a model's export, localizes a failure and searches for a fix."""

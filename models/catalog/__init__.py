"""The built-in suites, and the construction of a case from its id."""

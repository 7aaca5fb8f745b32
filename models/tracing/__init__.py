"""Instrumentation that runs a user's model and records its torch calls, modules and state.

Recording installs global hooks and switches the model to evaluation mode, so it is meant to run
in a disposable process.
"""

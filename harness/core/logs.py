"""The `--log FILE` log, which receives opparity's records and the output of its subprocesses."""

import logging
import os

LOG_VARIABLE = "OPPARITY_LOG"
"""The environment variable that holds the path of the log file."""

_logger = logging.getLogger("opparity")


def configure_logging() -> str | None:
    """Send opparity's log records to the file that `LOG_VARIABLE` currently names.

    Returns:
        The path of the log file. None or empty if logging is disabled.
    """
    for handler in [handler for handler in _logger.handlers if handler.name == LOG_VARIABLE]:
        _logger.removeHandler(handler)
        _logger.setLevel(logging.NOTSET)
        handler.close()
    if path := os.environ.get(LOG_VARIABLE):
        handler = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
        handler.name = LOG_VARIABLE
        handler.setFormatter(logging.Formatter("%(asctime)s %(process)d %(name)s: %(message)s"))
        _logger.addHandler(handler)
        _logger.setLevel(logging.DEBUG)
    return path

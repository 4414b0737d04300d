"""The `sennit` logger."""

import logging
import sys

_logger = logging.getLogger("sennit")


def emit(warns: bool, text: str) -> None:
    if not warns:
        _logger.info(text)
    elif _logger.hasHandlers():
        _logger.warning(text)
    elif _logger.isEnabledFor(logging.WARNING):
        # Python's own last resort would not say whose warning it is.
        print(f"sennit: warning: {text}", file=sys.stderr, flush=True)

"""lowerkit's loggers."""

import logging

log = logging.getLogger("lowerkit")
# The name of each stage as it starts.
progress = log.getChild("progress")

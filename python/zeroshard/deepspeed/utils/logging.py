"""`deepspeed.utils.logging`."""

from __future__ import annotations

import logging
from collections.abc import Collection

from zeroshard._job import rank

logger = logging.getLogger("DeepSpeed")


def log_dist(message: str, ranks: Collection[int] | None = None, level: int = logging.INFO) -> None:
    """Logs on the given ranks. -1 stands for all."""
    if ranks and (rank() in ranks or -1 in ranks):
        logger.log(level, "[Rank %d] %s", rank(), message)

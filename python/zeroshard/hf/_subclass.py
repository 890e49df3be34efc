"""A Trainer that turns the switch on for itself alone."""

from __future__ import annotations

from typing import Any

import transformers

from .. import _switch
from .._config import ConfigLike
from .._engine import Engine
from .._job_config import JobConfig
from . import _enable, _trainer


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """transformers' `Trainer`, as it is under `enable`, in a program that has not called that.

    Args:
        config: A dict, the path of a JSON file, or a `Config`. The default is ZeRO stage 3.
    """

    def __init__(self, *arguments: Any, config: ConfigLike | None = None, **options: Any) -> None:
        _enable.install()
        with _switch.turned_on(JobConfig(_switch.config() if config is None else config)):
            super().__init__(*arguments, **options)

    @property
    def engine(self) -> Engine | None:
        """The `Engine`, or None before the first call of `train` or `evaluate`."""
        unit = _trainer.unit_of(self)
        return unit and unit.sharded.engine  # type: ignore[return-value]

"""Refuses a config whose model would take hours to build and trace, as after a slip of a few zeros."""

from __future__ import annotations

import re
from typing import Any

from teraio_lightning.errors import ConfigError

_MOST_LAYERS = 1000  # eight times as many as Llama3-405B has
_COUNTS_LAYERS = re.compile(r"(.*_)?(layers?|blocks|depth)")


def refuse_absurd_depth(config: dict[str, Any]) -> None:
    for key, value in config.items():
        if isinstance(value, dict):  # the config of a part, such as `text_config`
            refuse_absurd_depth(value)
        elif isinstance(value, int) and value > _MOST_LAYERS and _COUNTS_LAYERS.fullmatch(str(key)):
            raise ConfigError(
                f"The config has {key}={value:,}, and at most {_MOST_LAYERS:,} layers can be estimated. "
                "Correct that number."
            )

"""Sorts the options of a script written for vLLM into those we take, those we skip and those we refuse."""

import difflib
import logging
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any

from snugllm._config.options import EngineOptions
from snugllm._config.vllm_options import LACKING, UNNEEDED_SWITCHES, UNNEEDED_VALUES
from snugllm._errors import ConfigError

logger = logging.getLogger(__name__)

OPTION_NAMES = tuple(field.name for field in fields(EngineOptions))


def engine_options(model: str, given: Mapping[str, Any], spell: Callable[[str], str] = str) -> EngineOptions:
    """`spell` writes an option's name as the user did."""
    unneeded = []
    for name, value in given.items():
        if name in UNNEEDED_SWITCHES or name in UNNEEDED_VALUES:
            unneeded.append(spell(name))
        elif name in LACKING:
            if value is not None and value not in LACKING[name]:
                asked = spell(name) if value is True else f"{spell(name)}={reprlib.repr(value)}"
                raise ConfigError(f"{asked} is not supported: snugllm lacks that feature. Leave it out.")
        elif name not in OPTION_NAMES:
            similar = difflib.get_close_matches(name, OPTION_NAMES, n=1, cutoff=0.8)
            remedy = (
                f"Did you mean {similar[0]}?" if similar else "`snugllm serve --help` lists those that are."
            )
            raise ConfigError(f"The option {name} is not supported. {remedy}")
    if unneeded:
        logger.info("These options have no effect, since snugllm does not need them: %s", ", ".join(unneeded))
    return EngineOptions(model, **{name: value for name, value in given.items() if name in OPTION_NAMES})

"""A request for the next message of a conversation, in no protocol's words."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from snugllm._errors import RequestError
from snugllm.sampling_params import SamplingParams

ToolChoice = Literal["none", "auto", "required"]


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None = None
    parameters: Mapping[str, Any] | None = None  # a JSON schema
    strict: bool = False  # whether every call must fit it

    def __post_init__(self) -> None:
        if re.search(r'[\s{(<"\\]', self.name):  # a parser would take these for the end of the name
            raise RequestError(
                f"The function name {self.name!r} may hold no space, quote or bracket.", "tools"
            )

    def for_template(self) -> dict[str, Any]:
        fields = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": {k: v for k, v in fields.items() if v is not None}}


@dataclass(frozen=True)
class Conversation:
    """What the chat template reads. Messages have the form of Chat Completions, as templates expect."""

    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Tool] = ()
    reasoning_effort: str | None = None  # "none" turns thinking off, and None leaves it to the template
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    mm_processor_kwargs: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ChatRequest:
    conversation: Conversation
    params: SamplingParams
    tool_choice: ToolChoice = "auto"
    named_tool: str | None = None  # with "required": the one tool to call, once
    parallel_tool_calls: bool = True
    cache_salt: str | None = None

"""Names the LoRA adapter that a prompt is answered with."""

import os
from dataclasses import dataclass, field

__all__ = ["LoRARequest"]


@dataclass(unsafe_hash=True)
class LoRARequest:
    """`lora_path` is a folder that PEFT saved, or a name on the Hugging Face hub.

    The files are read when a name, an id and a path first come together, or each time with `load_inplace`.
    """

    lora_name: str
    lora_int_id: int
    lora_path: str
    base_model_name: str | None = field(default=None, compare=False)
    load_inplace: bool = field(default=False, compare=False)

    def __post_init__(self) -> None:
        if self.lora_int_id < 1 or not self.lora_path:
            raise ValueError("A LoRARequest needs a lora_int_id of at least 1, and a lora_path.")
        self.lora_path = os.fspath(self.lora_path)

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def path(self) -> str:
        return self.lora_path

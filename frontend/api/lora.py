"""A request's choice of adapter."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from samebit.frontend.api import validation


@dataclass(frozen=True)
class LoRARequest:
    """A LoRA adapter that PEFT has saved. Its weights decide a result; its name and id do not."""

    lora_name: str
    lora_int_id: int
    lora_path: str = ""  # a folder, or a name on the hub
    base_model_name: str | None = field(default=None, compare=False)
    load_inplace: bool = field(default=False, compare=False)  # replace what `add_lora` has read

    def __post_init__(self) -> None:
        path: object = self.lora_path
        path = os.fspath(path) if isinstance(path, os.PathLike) else path
        if not validation.text("lora_path", path):
            raise validation.refuse("lora_path", "a folder or a name on the hub", path)
        object.__setattr__(self, "lora_path", path)
        validation.text("lora_name", self.lora_name)
        validation.integer("lora_int_id", self.lora_int_id, 1)
        validation.flag("load_inplace", self.load_inplace)

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def path(self) -> str:
        return self.lora_path


# One for all prompts, or one for each. None is the base model.
LoRARequests = LoRARequest | Sequence[LoRARequest | None] | None

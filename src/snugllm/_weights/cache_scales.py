"""The scales that a checkpoint was calibrated with, for a cache of plain e4m3 codes."""

from pathlib import Path

import torch
from torch import Tensor

from snugllm._config.model.split import Share
from snugllm._errors import ConfigError
from snugllm._weights.contents import Contents
from snugllm._weights.files import MappedFiles, read_headers

CacheScales = dict[int, tuple[Tensor, Tensor]]  # by cache-writing layer: for keys and values, [kv heads, 1]


def read_cache_scales(folder: Path, share: Share) -> CacheScales:
    """For this rank's heads. An absent scale is 1, and where all of them are, the result is empty."""
    if share.whole.quantization is None or share.whole.quantization.method == "gguf":
        return {}
    entries = read_headers(folder)
    names, files = Contents(share.whole, entries).stored_names, MappedFiles(entries)

    def read(layer: int, side: str) -> Tensor:
        name = names.get(f"model.layers.{layer}.self_attn.{side}_scale")
        scales = files.read(name).float().view(-1, 1) if name else torch.ones(1, 1)
        if not (scales.isfinite() & (scales > 0)).all():
            raise ConfigError(
                f"{name} is not a positive number. Set kv_cache_dtype to a format other than fp8."
            )
        heads = share.whole.layers[layer].kv_heads
        return scales.expand(heads, 1)[list(share.heads(heads))]

    writers = [index for index, layer in enumerate(share.whole.layers) if layer.kv_source is None]
    found = {layer: (read(layer, "k"), read(layer, "v")) for layer in writers}
    return found if any((side != 1).any() for sides in found.values() for side in sides) else {}

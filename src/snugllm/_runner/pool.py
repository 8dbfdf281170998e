"""The cache's memory on the device: the slabs, and the tables that say which slot holds which."""

import numpy as np
import torch

from snugllm._errors import ConfigError
from snugllm._kv_cache.layout import NULL_SLAB
from snugllm._ops.layer_cache import LayerCache
from snugllm._ops.transfer import upload
from snugllm._runner.protocol import RunnerSetup
from snugllm._step import Ints, Step
from snugllm._weights.cache_scales import CacheScales


class Pool:
    """All slabs, and a table per group. One slot past the last is spare: it points at the null slab."""

    def __init__(self, setup: RunnerSetup, num_slabs: int, scales: CacheScales) -> None:
        self._layout = layout = setup.layout
        try:
            # Never cleared: no row is read before it is written, and a CPU's untouched pages cost nothing.
            self.slabs = torch.empty(num_slabs, layout.slab_bytes, dtype=torch.uint8, device=setup.device)
        except RuntimeError as error:
            raise ConfigError(
                f"A cache of {num_slabs * layout.slab_bytes / 2**30:.2f} GiB does not fit in the "
                f"{setup.device} device's memory. Lower kv_cache_memory_bytes or gpu_memory_utilization."
            ) from error

        # The tables lie end to end, so that one write updates them all. Their rows are 16-byte aligned.
        slots = setup.max_num_seqs + 1
        columns = np.array([-(-g.slabs_for(setup.max_model_len) // 4) * 4 for g in layout.groups])
        sizes = slots * columns
        self._cells = torch.full((int(sizes.sum()),), NULL_SLAB, dtype=torch.int32, device=setup.device)
        tables = [cells.view(slots, -1) for cells in self._cells.split_with_sizes(sizes.tolist())]
        owners = [layout.table_owner(g) for g in range(len(layout.groups))]
        self._columns, self._origins = columns[owners], (sizes.cumsum() - sizes)[owners]
        self.tables = [tables[owner] for owner in owners]

        written = {
            layer: LayerCache.of(self.slabs, layout, layer, self.tables)
            for group in layout.main_groups
            for layer in group.layers
        }
        for layer, sides in scales.items():
            if written[layer].group.format.name == "fp8_e4m3":
                written[layer] = written[layer].with_channel_scales(*sides)
        self.caches = tuple(
            written[index if layer.kv_source is None else layer.kv_source]
            for index, layer in enumerate(setup.spec.layers)
        )

    def prepare(self, step: Step) -> None:
        """Apply what the scheduler changed since the last step."""
        if len(step.slab_copies):
            self._copy_slabs(step.slab_copies)
        if len(step.table_updates):
            self._update_tables(step.table_updates)

    def reserve_first_slot(self, length: int, chunk: int) -> None:
        """With no scheduler: give slot 0 its `slabs_per_request`. A sliding group's serve as a ring."""
        first = NULL_SLAB + 1
        for group, table in zip(self._layout.groups, self.tables, strict=True):
            start, end, slabs = (
                group.first_column(0),
                group.slabs_for(length),
                group.peak_slabs(length, chunk),
            )
            table[0, start:end] = first + torch.arange(end - start) % slabs
            first += slabs

    def _copy_slabs(self, copies: Ints) -> None:
        overwritten = {int(slab): self.slabs[slab].clone() for slab in np.intersect1d(*copies.T)}
        for source, target in copies.tolist():
            self.slabs[target] = overwritten.get(source, self.slabs[source])

    def _update_tables(self, updates: Ints) -> None:
        groups, slots, columns, slabs = updates.T
        cells = self._origins[groups] + slots * self._columns[groups] + columns
        staged = upload(np.array([cells, slabs], np.int32), self._cells.device)
        self._cells[staged[0]] = staged[1]

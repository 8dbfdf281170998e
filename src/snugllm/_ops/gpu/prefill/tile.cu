// A row of `Pass.tiles`: see passes.py.
struct alignas(16) Tile { int slot, first, end, chunk_start; };

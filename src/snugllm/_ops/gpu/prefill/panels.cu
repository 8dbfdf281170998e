// How one warp of hopper.cu fills the ring with a job's keys and values: from the scratch memory, or IN_PLACE from a
// cache whose rows already are what the tensor cores take.

constexpr int KEY_SLOTS = PANELS / SLOT_PANELS, VALUE_SLOTS = VALUE_PANELS / SLOT_PANELS;
constexpr int GRAINS = TILE / GRAIN;  // a grain's tokens lie in one slab

static_assert(PANELS % SLOT_PANELS == 0 && VALUE_PANELS % SLOT_PANELS == 0, "keys and values fill whole slots");
static_assert(!IN_PLACE || PARTS == 1, "a job reads whole rows of the cache");

// See scratch.py. One thread is enough. It reads all of a tile's keys, and then its job's part of the values.
DEVICE void stream_scratch(Ring& ring, Cursor& cursor, const Job& job, const char* head) {
#pragma unroll 1
  for (int tile = job.first_tile; tile < job.end_tile; tile++) {
#pragma unroll 1
    for (int nth = 0; nth < KEY_SLOTS + VALUE_SLOTS; nth++)
      ring.fill(cursor, head + (long long)tile * TILE_BYTES + (nth < KEY_SLOTS ? nth : nth + job.part * VALUE_SLOTS) * SLOT_BYTES);
  }
}

// The pool as one matrix, whose rows are keys and values. See layout.py.
struct CacheRows {
  const char* rows;
  const TensorMap& map;
  const int* table;
  int table_stride, slab_rows;

  // The whole warp calls this.
  __device__ __forceinline__ void stream(Ring& ring, Cursor& cursor, const Job& job, const Tile* tiles, int head) const {
#pragma unroll 1
    for (int index = job.first_tile; index < job.end_tile; index++) {
      // Lane g finds the first key of grain g. Past the context's end there may be no slab.
      const Tile tile = tiles[index];
      const int written = __shfl_sync(ALL_LANES, tile.end - tile.first, 0);
      const unsigned position = min(tile.first + int(threadIdx.x % GRAINS) * GRAIN, (tile.end - 1) & -GRAIN);
      const int slab = table[(long long)tile.slot * table_stride + position / SLAB_TOKENS];
      const int first_key = slab * slab_rows + head * 2 * SLAB_TOKENS + position % SLAB_TOKENS;
      if (written >= TILE) copy_grains(ring, cursor, first_key);
      else copy_written_rows(ring, cursor, first_key, written);
      cursor.advance(KEY_SLOTS + VALUE_SLOTS);
    }
  }

  DEVICE int row_offset(int nth) { return nth < KEY_SLOTS ? 0 : SLAB_TOKENS; }
  DEVICE int first_dim(int nth) { return nth % KEY_SLOTS * SLOT_PANELS * 64; }

  // This warp shares its scheduler with two that are busy, so every instruction here counts.
  __device__ __forceinline__ void copy_grains(Ring& ring, Cursor cursor, int first_key) const {
    int keys[GRAINS];
#pragma unroll
    for (int grain = 0; grain < GRAINS; grain++) keys[grain] = __shfl_sync(ALL_LANES, first_key, grain);
#pragma unroll
    for (int nth = 0; nth < KEY_SLOTS + VALUE_SLOTS; nth++, cursor.advance()) {
      char* slot = ring.await_room(cursor);
      Barrier& filled = ring.filled[cursor.slot];
      if (elect_one()) {
        expect_bytes(filled, SLOT_BYTES);
#pragma unroll
        for (int box = 0; box < GRAINS * SLOT_PANELS; box++)
          copy_expected_box(filled, slot + box * GRAIN * 128, map, keys[box % GRAINS] + row_offset(nth),
                            first_dim(nth) + box / GRAINS * 64, false);
        filled.arrive();
      }
    }
  }

  // Unwritten rows may be NaN, which a zero weight would not hide. So a context's last tile gets zeros for them.
  __device__ __forceinline__ void copy_written_rows(Ring& ring, Cursor cursor, int first_key, int written) const {
#pragma unroll 1
    for (int nth = 0; nth < KEY_SLOTS + VALUE_SLOTS; nth++, cursor.advance()) {
      char* slot = ring.await_room(cursor);
#pragma unroll 4
      for (int unit = threadIdx.x % 32; unit < SLOT_BYTES / 16; unit += 32) {
        const int token = unit / 8 % TILE, dim = first_dim(nth) + unit / PANEL_UNITS * 64 + unit % 8 * 8;
        const long long row = __shfl_sync(ALL_LANES, first_key, token / GRAIN) + row_offset(nth) + token % GRAIN;
        copy_async(slot + (unit ^ token % 8) * 16, rows + (row * DIM + dim) * 2, token < written && dim < DIM);
      }
      commit_copies();
      await_copies<0>();
      publish_writes();
      __syncwarp();
      ring.filled[cursor.slot].arrive_if(threadIdx.x % 32 == 0);
    }
  }
};

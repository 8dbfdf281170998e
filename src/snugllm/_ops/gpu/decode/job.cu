// A block's job: one KV split, for some of the queries that meet one KV head. The kernel begins here, and goes on in
// warp.cu or wide.cu.
//
// Those queries are the *columns* of the products: column c is head `c % GROUP` of row `c / GROUP` of the run. A block
// takes COLUMN_TILES tiles of 8 columns. Blocks that share a split are neighbours, so they read it from memory once.

constexpr int WARPS = THREADS / 32;
constexpr int Q_HEADS = KV_HEADS * GROUP;
constexpr bool COMPACT = KEY_DIM < VALUE_DIM;  // then V also stands for the dims of K that rope leaves alone
constexpr int QUERY_DIM = KEY_DIM + (COMPACT ? VALUE_DIM : 0);

static_assert(SINK_TOKENS == TILE, "no split begins among the sinks, unless a window does");

// A launch that reads less than about this leaves L2 to what was there. A longer one is faster if it turns L2 over.
constexpr float MOST_STREAMED_BYTES = 4e8;

// One layer's rows in one format. See layout.py.
struct Cache {
  const char *codes, *scales;
  const int* slot_table;
};

struct Job {
  int entry, kv_head, first_column, query_len;
  int run, start, end, position;
  Cache main, precise;
  int slab_bytes;
  const unsigned short* queries;
  Means<PLANES>* means;
  float* log_sums;
  float score_scale;

  // From here on, columns count from this block's first. Those past the run's last stand for its last row.
  __device__ __forceinline__ int columns() const { return min(query_len * GROUP - first_column, COLUMN_TILES * 8); }
  __device__ __forceinline__ int row(int column) const { return min((first_column + column) / GROUP, query_len - 1); }
  __device__ __forceinline__ int head(int column) const { return kv_head * GROUP + (first_column + column) % GROUP; }

  __device__ __forceinline__ const unsigned short* query(int column) const {
    return queries + ((run * query_len + row(column)) * Q_HEADS + head(column)) * QUERY_DIM;
  }

  // Where a column's results go: see `Partials`.
  __device__ __forceinline__ int output(int column) const {
    return (entry * query_len + row(column)) * Q_HEADS + head(column);
  }
};

// The tiles of a split, by their index. A format with precise copies has three stretches of them:
//
//     tokens     | sinks |   . . . . . . . . . . .   |  RECENT  | the run
//     precise    |=======|                           |==================|      8 tokens a tile: see `own_pairs`
//     main               |===================================|                 16 tokens a tile
//
// They overlap because each row has recent tokens of its own.
struct Tiles {
  static constexpr int HEAD_BYTES = SLAB_TOKENS * (Keys::ROW_BYTES + Values::ROW_BYTES);

  const Job& job;
  const int member, lane;  // of a team, and of the warp
  const Keys keys;
  const Values values;
  const unsigned first_scale;  // this lane's, in a slab
  const bool streamed;
  int main_begin, main_end, recent_begin;  // positions
  int first_main = 0, first_recent, count;
  int first_plain;  // of the tiles that every row of the run reads whole, as most are
  unsigned plain_count;

  DEVICE int covering(int tokens, int size) { return unsigned(max(tokens, 0) + size - 1) / size; }

  // Among a slab's scales. Half of the lanes copy the keys', and half the values'.
  template <int TOKENS> __device__ __forceinline__ unsigned first_of_side() const {
    return (job.kv_head * 2 + lane / TILE) * TOKENS * 4;
  }

  __device__ __forceinline__ Tiles(const Job& job, int member, int lane)
      : job(job), member(member), lane(lane),
        keys(job.kv_head * HEAD_BYTES + member * Keys::SHARE_BYTES, lane),
        values(job.kv_head * HEAD_BYTES + SLAB_TOKENS * Keys::ROW_BYTES + member * Values::SHARE_BYTES, lane),
        first_scale(kept(job.main.scales - job.main.codes + first_of_side<SLAB_TOKENS>() + lane % TILE * 4, lane)),
        streamed(float(job.end - job.start) * gridDim.x < MOST_STREAMED_BYTES / (HEAD_BYTES / SLAB_TOKENS)),
        main_begin(job.start & -TILE),
        main_end(job.end) {
    if (RECENT) {
      first_main = covering(min(job.end, SINK_TOKENS) - main_begin, HALF_TILE);
      main_begin = max(main_begin, SINK_TOKENS);
      main_end = min(main_end, job.position + job.query_len - RECENT);
      recent_begin = max(main_begin, (job.position + 1 - RECENT) & -HALF_TILE);
    }
    first_recent = first_main + covering(main_end - main_begin, TILE);
    count = first_recent + (RECENT ? covering(job.end - recent_begin, HALF_TILE) : 0);
    // The first tiles may have left the window of the run's last row.
    const int leaving = WINDOW ? covering(job.position + job.query_len - WINDOW - main_begin, TILE) : 0;
    first_plain = first_main + leaving;
    plain_count = max((min(main_end, job.position + 1 - RECENT) - main_begin) / TILE - leaving, 0);
  }

  __device__ __forceinline__ bool plain(int tile) const { return unsigned(tile - first_plain) < plain_count; }
  __device__ __forceinline__ bool main(int tile) const {
    return unsigned(tile - first_main) < first_recent - first_main;
  }
  __device__ __forceinline__ bool precise(int tile) const { return RECENT && !main(tile); }

  // Of a tile's first token.
  __device__ __forceinline__ unsigned main_position(int tile) const { return main_begin + (tile - first_main) * TILE; }
  __device__ __forceinline__ unsigned position(int tile) const {
    if (!precise(tile)) return main_position(tile);
    return tile < first_main ? tile * HALF_TILE : recent_begin + (tile - first_recent) * HALF_TILE;
  }

  __device__ __forceinline__ int slab(int tile) const {
    if (tile >= count) return 0;
    const unsigned at = position(tile);
    return *(precise(tile) ? job.precise.slot_table + at / PRECISE_SLAB_TOKENS : job.main.slot_table + at / SLAB_TOKENS);
  }

  // Starts to bring a whole tile into L2. Unlike a copy, that is safe while another kernel may still write the tile.
  __device__ __forceinline__ void prefetch(int tile, int slab) const {
    if (!main(tile)) return;
    const long long base = (long long)slab * job.slab_bytes;
    const unsigned place = main_position(tile) % SLAB_TOKENS;
    const char* head = job.main.codes + base + job.kv_head * HEAD_BYTES;
    if (lane == 0 && member == 0) {
      prefetch_stream(head + place * Keys::ROW_BYTES, TILE * Keys::ROW_BYTES);
      prefetch_stream(head + SLAB_TOKENS * Keys::ROW_BYTES + place * Values::ROW_BYTES, TILE * Values::ROW_BYTES);
    }
    if (SCALED) prefetch_word(job.main.codes + base + (first_scale + place * 4));
  }

  // Starts to copy this warp's share. Past the end it commits an empty group, since waits count groups.
  __device__ __forceinline__ void copy(Stage& stage, int tile, int slab) const {
    const long long base = (long long)slab * job.slab_bytes;
    if (main(tile)) {
      const char* source = job.main.codes + base;
      const unsigned place = main_position(tile) % SLAB_TOKENS;
      if (streamed) copy_codes<true>(stage, source, place, main_end - main_position(tile));
      else copy_codes<false>(stage, source, place, main_end - main_position(tile));
      if (SCALED) copy_four_async((char*)stage.scales + lane * 4, source + (first_scale + place * 4));
    } else if (RECENT && tile < count) {
      copy_precise(stage, base, position(tile) % PRECISE_SLAB_TOKENS);
    }
    commit_copies();
  }

  template <bool STREAMED>
  __device__ __forceinline__ void copy_codes(Stage& stage, const char* slab, unsigned place, int written_rows) const {
    keys.copy<STREAMED>(stage.keys, slab, place, written_rows, lane);
    values.copy<STREAMED>(stage.values, slab, place, written_rows, lane);
  }

  __device__ __forceinline__ void copy_precise(Stage& stage, long long base, unsigned place) const {
    const char* key_rows = job.precise.codes + job.kv_head * PRECISE_SLAB_TOKENS * (KEY_DIM + VALUE_DIM) + base;
    const char* value_rows = key_rows + PRECISE_SLAB_TOKENS * KEY_DIM;
    Keys::copy_precise(stage.keys, key_rows + place * KEY_DIM + member * Keys::DIMS, lane);
    Values::copy_precise(stage.values, value_rows + place * VALUE_DIM + member * Values::DIMS, lane);
    const unsigned scale = first_of_side<PRECISE_SLAB_TOKENS>() + (place + lane % HALF_TILE) * 4;
    copy_four_async((char*)stage.scales + lane * 4, job.precise.scales + base + scale);
  }

  // Readies a tile whose copies have landed.
  __device__ __forceinline__ void unfold(Stage& stage, int tile) const {
    if (precise(tile)) {
      Keys::part_nibbles(stage.keys, lane);
      Values::part_nibbles(stage.values, lane);
      unsigned& scale = stage.scales[lane / TILE][lane % TILE];
      scale = nibble_scale(scale, lane % TILE < HALF_TILE);
    } else if (CODE == UINT3) {
      __syncwarp();
      keys.unfold(stage.keys, lane);
      values.unfold(stage.values, lane);
    }
    __syncwarp();
  }

  // Whether the row at position `own` reads a token, in its precise copy or in the main one.
  DEVICE bool visible(int own, int token, bool precise) {
    const unsigned age = own - token;  // a later token's wraps around
    const bool has_copy = (age < RECENT) | (token < SINK_TOKENS);
    return (age < (WINDOW ? WINDOW : 1u << 31)) & (!RECENT | precise == has_copy);
  }
};

DEVICE void attend(const Job& job);

KERNEL(THREADS, BLOCKS_PER_SM)
attend_splits(const unsigned short* queries, Plan plan, int entries, int query_len, Means<PLANES>* means, float* log_sums,
              const char* codes, const char* scales, const int* table, int table_stride,
              const char* precise_codes, const char* precise_scales, const int* precise_table, int precise_table_stride,
              int slab_bytes, float score_scale) {
  const unsigned blocks = (query_len * GROUP + COLUMN_TILES * 8 - 1) / (COLUMN_TILES * 8);  // for each split and KV head
  const auto [entry, kv_head, split] = task_at(blockIdx.x / blocks, plan, entries, query_len);
  const int first_column = blockIdx.x % blocks * COLUMN_TILES * 8;
  const auto [run, slot, start, end, position, _] = split;
  if (start >= end) return;
  // The tables are settled as early as the plan is.
  const Cache main{codes, scales, table + (long long)slot * table_stride};
  const Cache precise{precise_codes, precise_scales, precise_table + (long long)slot * precise_table_stride};
  attend({entry, kv_head, first_column, query_len, run, start, end, position, main, precise, slab_bytes, queries, means,
          log_sums, score_scale});
}

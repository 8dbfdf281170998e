// A block's job: one KV split, for some of the queries that meet one KV head. The kernel begins here, and goes on in
// warp.cu or wide.cu.
//
// Those queries are the *columns* of the products: column c is head `c % GROUP` of row `c / GROUP` of the run. A block
// takes COLUMN_TILES tiles of 8 columns. Blocks that share a split are neighbours, so they read it from memory once.

constexpr int Q_HEADS = KV_HEADS * GROUP;
constexpr bool COMPACT = KEY_DIM < VALUE_DIM;  // then V also stands for the dims of K that rope leaves alone
constexpr int QUERY_DIM = KEY_DIM + (COMPACT ? VALUE_DIM : 0);

static_assert(SINK_TOKENS == TILE, "the sinks are the first tile");

// See `KvSplits` in kv_splits.py.
struct alignas(16) Split { int run, slot, start, end, position, unused[3]; };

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
  float *means, *log_sums;
  float score_scale;

  // From here on, columns count from this block's first. Those past the run's last stand for its last row.
  __device__ __forceinline__ int columns() const { return min(query_len * GROUP - first_column, COLUMN_TILES * 8); }
  __device__ __forceinline__ int row(int column) const { return min((first_column + column) / GROUP, query_len - 1); }
  __device__ __forceinline__ int head(int column) const { return kv_head * GROUP + (first_column + column) % GROUP; }

  __device__ __forceinline__ const unsigned short* query(int column) const {
    return queries + ((run * query_len + row(column)) * Q_HEADS + head(column)) * QUERY_DIM;
  }

  // Where a column's results go: see `Partials`.
  __device__ __forceinline__ long long output(int column) const {
    return (entry * query_len + row(column)) * Q_HEADS + head(column);
  }
};

// The tiles of a split that are read in one code. A format with precise copies makes two passes:
//
//     tokens     | sinks |   . . . . . . . . . . .   |  RECENT  | the run
//     UINT8      |=======|                           |==================|      as if the two lay side by side
//     CODE               |===================================|
//
// They overlap because each row has recent tokens of its own.
template <Code C> struct Pass {
  static constexpr bool PRECISE = C != CODE;
  static constexpr int TOKENS = PRECISE ? PRECISE_SLAB_TOKENS : SLAB_TOKENS;

  const Keys<C> keys;
  const Values<C> values;
  Cache cache;
  int begin, end, sinks_end;

  __device__ __forceinline__ Pass(const Job& job, int lane)
      : keys(lane), values(lane), cache(PRECISE ? job.precise : job.main), begin(job.start & -TILE), end(job.end) {
    if (PRECISE) {
      sinks_end = min(max(begin, (job.position + 1 - RECENT) & -TILE), end);
      begin = begin == 0 && sinks_end > 0 ? sinks_end - TILE : sinks_end;
    } else if (RECENT) {
      begin = max(begin, SINK_TOKENS);
      end = min(end, job.position + job.query_len - RECENT);
    }
    cache.codes += job.kv_head * TOKENS * (Keys<C>::ROW_BYTES + Values<C>::ROW_BYTES);
    cache.scales += (job.kv_head * 2 + lane / 4 % 2) * TOKENS * 4 + lane % 4 * 16;  // four lanes copy each side's
  }

  // The first position of the tile at `at`, which lies in [begin, end).
  __device__ __forceinline__ unsigned position(int at) const { return PRECISE && at < sinks_end ? 0 : at; }

  __device__ __forceinline__ int slab(int at) const { return at < end ? cache.slot_table[position(at) / TOKENS] : 0; }

  // Starts to copy the share of one `member` of a team. Past the end it commits an empty group, since waits count groups.
  __device__ __forceinline__ void copy(Stage<C>& stage, int at, int slab, const Job& job, int member, int lane) const {
    if (at < end) {
      const long long base = (long long)slab * job.slab_bytes;
      const int place = position(at) % TOKENS;
      const char* key_rows = cache.codes + base + place * Keys<C>::ROW_BYTES;
      const char* value_rows = cache.codes + base + TOKENS * Keys<C>::ROW_BYTES + place * Values<C>::ROW_BYTES;
      keys.copy(stage.keys, key_rows + member * Keys<C>::SHARE_BYTES, end - at, lane);
      values.copy(stage.values, value_rows + member * Values<C>::SHARE_BYTES, end - at, lane);
      if (SCALED && lane < 8) copy_async((char*)stage.scales + lane * 16, cache.scales + base + place * 4, true);
    }
    commit_copies();
  }

  // Readies a tile whose copies have landed.
  __device__ __forceinline__ void unfold(Stage<C>& stage, int lane) const {
    if (C == UINT3) {
      keys.unfold(stage.keys, lane);
      values.unfold(stage.values, lane);
    }
    __syncwarp();
  }

  // Whether every row of the run reads all of a tile in this pass. Most tiles need no mask.
  __device__ __forceinline__ bool wholly_visible(const Job& job, int at) const {
    const bool in_windows = !WINDOW || at >= job.position + job.query_len - WINDOW;
    return !PRECISE && in_windows && at + TILE <= min(end, job.position + 1 - RECENT);
  }

  // Whether the row at position `own` reads a token in this pass.
  DEVICE bool visible(int own, int token) {
    const unsigned age = own - token;  // a later token's wraps around
    const bool in_window = age < (WINDOW ? WINDOW : 1u << 31);
    if (!RECENT) return in_window;
    return in_window && (PRECISE ? age < RECENT || token < SINK_TOKENS : age >= RECENT);
  }
};

DEVICE void attend(const Job& job);

KERNEL(THREADS, BLOCKS_PER_SM)
attend_splits(const unsigned short* queries, const Split* splits, float* means, float* log_sums, int query_len,
              const char* codes, const char* scales, const int* table, int table_stride,
              const char* precise_codes, const char* precise_scales, const int* precise_table, int precise_table_stride,
              int slab_bytes, float score_scale) {
  const unsigned blocks = (query_len * GROUP + COLUMN_TILES * 8 - 1) / (COLUMN_TILES * 8);  // for each split and KV head
  const int entry = blockIdx.x / blocks / KV_HEADS, kv_head = blockIdx.x / blocks % KV_HEADS;
  const int first_column = blockIdx.x % blocks * COLUMN_TILES * 8;
  // The splits and the tables are settled before the kernel in heads.py lets this one start.
  const int4 split = __ldcg((const int4*)&splits[entry]);
  const int run = split.x, slot = split.y, start = split.z, end = split.w;
  const int position = __ldcg(&splits[entry].position);
  if (start >= end) return;
  const Cache main{codes, scales, table + (long long)slot * table_stride};
  const Cache precise{precise_codes, precise_scales, precise_table + (long long)slot * precise_table_stride};
  attend({entry, kv_head, first_column, query_len, run, start, end, position, main, precise, slab_bytes, queries, means,
          log_sums, score_scale});
}

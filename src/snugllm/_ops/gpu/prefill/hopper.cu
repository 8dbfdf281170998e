// Flash attention over the scratch memory on Hopper: what portable.py computes, with the tensor cores kept busy.
//
// A block stays on its multiprocessor and works through jobs. One thread streams panels of keys and values
// (see scratch.py) into a ring of slots. Two warpgroups of 64 queries each read every slot, and take turns at
// the tensor cores, so that one's softmax hides behind the other's products.
//
// hopper.py supplies the constants in capitals that are not defined here.

constexpr int TILE = 64, PANEL_BYTES = TILE * 128, PANELS = (DIM + 63) / 64, VALUE_PANELS = PANELS / PARTS;
constexpr int SLOT_BYTES = SLOT_PANELS * PANEL_BYTES, TILE_BYTES = 2 * PANELS * PANEL_BYTES;
constexpr int KEY_SLOTS = PANELS / SLOT_PANELS, VALUE_SLOTS = VALUE_PANELS / SLOT_PANELS;
constexpr int TURN_BARRIER = 1, QUERY_BARRIER = 3;
constexpr unsigned ALL_LANES = 0xffffffff;
constexpr float PEAK_SLACK = 6;  // the running peak may lag by this many powers of two, so it seldom moves

struct Memory {
  char queries[2][PANELS][PANEL_BYTES];
  char ring[SLOTS][SLOT_BYTES];
  Barrier filled[SLOTS], drained[SLOTS];
};
static_assert(sizeof(Memory) <= SHARED_BYTES, "hopper.py reserves too little shared memory");

// See `Pass` in passes.py.
struct alignas(16) Item { int first_row, first_query, length, first_token, first_tile, end_tile, unused[2]; };

// A work item, for one KV head and one part of V's dims.
struct Job : Item {
  int head, part;

  __device__ __forceinline__ Job(const Item* items, int index, int heads)
      : Item(items[index / PARTS / heads]), head(index / PARTS % heads), part(index % PARTS) {}

  __device__ __forceinline__ int token(int query) const { return min((first_query + query) / GROUP, length - 1); }

  // Where a query's head starts in `queries` and in `out`.
  __device__ __forceinline__ long long offset(int query) const {
    return ((long long)(first_row + token(query)) * Q_HEADS + head * GROUP + (first_query + query) % GROUP) * DIM;
  }
};

struct Cursor {
  int slot = 0, parity = 0;

  __device__ __forceinline__ void advance() {
    if (++slot == SLOTS) slot = 0, parity ^= 1;
  }
};

DEVICE void stream_panels(Memory& memory, const Job& job, const char* head, Cursor& cursor) {
#pragma unroll 1
  for (int tile = job.first_tile; tile < job.end_tile; tile++) {
#pragma unroll 1
    for (int slot = 0; slot < KEY_SLOTS + VALUE_SLOTS; slot++, cursor.advance()) {
      const int skipped = slot < KEY_SLOTS ? 0 : job.part * VALUE_SLOTS;
      memory.drained[cursor.slot].wait(cursor.parity ^ 1);
      memory.filled[cursor.slot].copy(memory.ring[cursor.slot],
                                      head + (long long)tile * TILE_BYTES + (slot + skipped) * SLOT_BYTES, SLOT_BYTES);
    }
  }
}

DEVICE float over_quad(float x, bool sum) {
  for (int distance = 1; distance < 4; distance *= 2) {
    const float other = __shfl_xor_sync(ALL_LANES, x, distance);
    x = sum ? x + other : fmaxf(x, other);
  }
  return x;
}

// One warpgroup. A thread holds parts of two queries: `query` and `query + 8`.
struct Reader {
  Memory& memory;
  const int side, thread;
  Cursor cursor;
  int held;  // the slot whose products were committed last
  Product scores, sums[VALUE_PANELS];
  unsigned weights[TILE / 16][4];
  float peaks[2], totals[2];
  int ahead[2];  // see `Chunk.lookahead`

  __device__ __forceinline__ int query() const { return side * 64 + thread / 32 * 16 + thread % 32 / 4; }
  __device__ __forceinline__ void take_turn() const { sync_threads(TURN_BARRIER + side, 256); }
  __device__ __forceinline__ void pass_turn() const { arrive_threads(TURN_BARRIER + 1 - side, 256); }

  __device__ __forceinline__ void request_queries(const Job& job, const unsigned short* queries) const {
#pragma unroll
    for (int row = thread / 8; row < 64; row += 16) {
      const unsigned short* source = queries + job.offset(side * 64 + row) + thread % 8 * 8;
#pragma unroll
      for (int panel = 0; panel < PANELS; panel++)
        if (panel * 64 + thread % 8 * 8 < DIM)
          copy_async(memory.queries[side][panel] + row * 128 + (thread ^ row) % 8 * 16, (const char*)(source + panel * 64), true);
    }
    commit_copies();
  }

  __device__ __forceinline__ unsigned open_slot() {
    memory.filled[cursor.slot].wait(cursor.parity);
    begin_products();
    return shared_address(memory.ring[cursor.slot]) / 16;
  }

  template <int PENDING> __device__ __forceinline__ void release_held() {
    await_products<PENDING>();
    memory.drained[held].arrive_if(thread % 32 == 0);
  }

  __device__ __forceinline__ void close_slot(bool first_of_turn) {
    commit_products();
    if (!first_of_turn) release_held<1>();
    held = cursor.slot;
    cursor.advance();
  }

  __device__ __forceinline__ void start_scores(bool first_of_turn) {
    const unsigned queries = opaque(shared_address(memory.queries[side]) / 16);
#pragma unroll
    for (int slot = 0; slot < KEY_SLOTS; slot++) {
      const unsigned keys = open_slot();
#pragma unroll
      for (int step = 0; step < SLOT_PANELS * 4; step++) {
        const int units = step / 4 * (PANEL_BYTES / 16) + step % 4 * 2;
        if (slot * SLOT_PANELS * 64 + step * 16 < DIM)
          product_by_rows<BFLOAT>(scores, queries + slot * (SLOT_BYTES / 16) + units, keys + units, slot + step > 0);
      }
      close_slot(first_of_turn && slot == 0);
    }
  }

  __device__ __forceinline__ void start_sums() {
#pragma unroll
    for (int slot = 0; slot < VALUE_SLOTS; slot++) {
      const unsigned values = open_slot();
#pragma unroll
      for (int step = 0; step < TILE / 16; step++) {
#pragma unroll
        for (int panel = 0; panel < SLOT_PANELS; panel++)
          product_by_columns<BFLOAT>(sums[slot * SLOT_PANELS + panel], weights[step], values + panel * (PANEL_BYTES / 16) + step * 128);
      }
      close_slot(slot == 0);
    }
  }

  __device__ __forceinline__ void end_turn() {
    pass_turn();
    release_held<0>();
    pin(scores);
#pragma unroll
    for (int panel = 0; panel < VALUE_PANELS; panel++) pin(sums[panel]);
  }

  // Element i of a Product is query `i / 2 % 2`, and column `i / 4 * 8 + i % 2` from this thread's first.
  __device__ __forceinline__ void soften(const Job& job, int tile, float score_scale) {
    const int first = tile * TILE - job.first_token;
    if (first + TILE - 1 > job.token(0) || (WINDOW && job.token(127) - first >= WINDOW)) {
      const int column = first + thread % 4 * 2;
      const int ages[2] = {job.token(query()) + ahead[0] - column, job.token(query() + 8) + ahead[1] - column};
#pragma unroll
      for (int i = 0; i < 32; i++)
        if (unsigned(ages[i / 2 % 2] - (i / 4 * 8 + i % 2)) >= (WINDOW ? WINDOW + ahead[i / 2 % 2] : 1u << 31))
          scores[i] = __int_as_float(0xff800000);
    }
    float tops[2] = {scores[0], scores[2]};
#pragma unroll
    for (int i = 0; i < 32; i++) tops[i / 2 % 2] = fmaxf(tops[i / 2 % 2], scores[i]);
    if (__any_sync(ALL_LANES, tops[0] * score_scale > peaks[0] + PEAK_SLACK || tops[1] * score_scale > peaks[1] + PEAK_SLACK)) {
#pragma unroll
      for (int q = 0; q < 2; q++) {
        const float peak = fmaxf(over_quad(tops[q], false) * score_scale, peaks[q]), decay = fast_exp2(peaks[q] - peak);
        peaks[q] = peak, totals[q] *= decay;
#pragma unroll
        for (int i = 0; i < VALUE_PANELS * 16; i++) sums[i / 16][i % 16 / 2 * 4 + q * 2 + i % 2] *= decay;
      }
    }
#pragma unroll
    for (int pair = 0; pair < 16; pair++) {
      const float low = fast_exp2(scores[2 * pair] * score_scale - peaks[pair % 2]);
      const float high = fast_exp2(scores[2 * pair + 1] * score_scale - peaks[pair % 2]);
      totals[pair % 2] += low + high;
      weights[pair / 4][pair % 4] = pack<BFLOAT>(low, high);
    }
  }

  __device__ __forceinline__ void attend(const Job& job, const int* lookahead, float score_scale) {
#pragma unroll
    for (int q = 0; q < 2; q++)
      peaks[q] = -1e30f, totals[q] = 0, ahead[q] = WINDOW ? lookahead[job.first_row + job.token(query() + 8 * q)] : 0;
#pragma unroll
    for (int i = 0; i < VALUE_PANELS * 32; i++) sums[i / 32][i % 32] = 0;
    await_copies<0>();
    publish_writes();
    sync_threads(QUERY_BARRIER + side, 128);
    take_turn();
    start_scores(true);
    end_turn();
    for (int tile = job.first_tile; tile < job.end_tile - 1; tile++) {
      soften(job, tile, score_scale);
      take_turn();
      start_sums();
      start_scores(false);
      end_turn();
    }
  }

  // The last tile is apart so that the next job's queries can be on their way meanwhile.
  __device__ __forceinline__ void finish(const Job& job, float score_scale, unsigned short* out) {
    soften(job, job.end_tile - 1, score_scale);
    take_turn();
    start_sums();
    end_turn();
#pragma unroll
    for (int q = 0; q < 2; q++) {
      const float share = 1 / over_quad(totals[q], true);
      const int first_dim = job.part * VALUE_PANELS * 64 + thread % 4 * 8;
      unsigned short* target = out + job.offset(query() + 8 * q) + first_dim;
      const bool real = job.first_query + query() + 8 * q < job.length * GROUP;
#pragma unroll
      for (int run = 0; run < VALUE_PANELS * 2; run++) {
        unsigned words[4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
          const float* pair = &sums[run / 2][run % 2 * 16 + i * 4 + q * 2];
          words[i] = pack<BFLOAT_OUT>(pair[0] * share, pair[1] * share);
        }
        transpose_quad(words);
        if (real && first_dim + run * 32 < DIM) *(uint4*)(target + run * 32) = {words[0], words[1], words[2], words[3]};
      }
    }
  }

  // Lane i of four ends up with everyone's word i, and so with 16 bytes in a row.
  __device__ __forceinline__ void transpose_quad(unsigned (&words)[4]) const {
#pragma unroll
    for (int swap = 0; swap < 4; swap++) {
      const int bit = 1 + swap / 2, low = swap % 2 * (3 - bit);
      const bool upper = thread & bit;
      const unsigned received = __shfl_xor_sync(ALL_LANES, upper ? words[low] : words[low + bit], bit);
      words[low] = upper ? received : words[low], words[low + bit] = upper ? words[low + bit] : received;
    }
  }
};

KERNEL(384, 1)
attend_items(const unsigned short* queries, const char* scratch, const Item* items, const int* lookahead,
             unsigned short* out, int first_head, int heads, int tile_count, int jobs, float score_scale) {
  Memory& memory = *(Memory*)shared_memory;
  const int warpgroup = __shfl_sync(ALL_LANES, threadIdx.x / 128, 0);
  if (threadIdx.x < SLOTS) memory.filled[threadIdx.x].expect_threads(1), memory.drained[threadIdx.x].expect_threads(8);
  publish_writes();
  __syncthreads();
  await_inputs();
  if (warpgroup == 2) {
    shrink_registers<40>();
    Cursor cursor;
    for (int index = blockIdx.x; threadIdx.x == 256 && index < jobs; index += gridDim.x) {
      const Job job(items, index, heads);
      stream_panels(memory, job, scratch + (long long)job.head * tile_count * TILE_BYTES, cursor);
    }
  } else {
    grow_registers<232>();
    queries += first_head * GROUP * DIM, out += first_head * GROUP * DIM;
    Reader reader{memory, warpgroup, int(threadIdx.x % 128)};
    if (warpgroup == 1) reader.pass_turn();
    reader.request_queries(Job(items, blockIdx.x, heads), queries);
    for (int index = blockIdx.x; index < jobs; index += gridDim.x) {
      const Job job(items, index, heads);
      reader.attend(job, lookahead, score_scale);
      sync_threads(QUERY_BARRIER + warpgroup, 128);
      if (index + gridDim.x < jobs) reader.request_queries(Job(items, index + gridDim.x, heads), queries);
      reader.finish(job, score_scale, out);
    }
    if (warpgroup == 0) reader.take_turn();  // the last one passed
  }
}

// Flash attention over the scratch memory on Hopper: what triton_prefill.py computes, with the tensor cores kept busy.
//
// A block stays on its multiprocessor and works through jobs. One thread streams panels of keys and values
// (see scratch.py) into a ring of slots. Two warpgroups of 64 queries each read every slot, and take turns at
// the tensor cores, so that one's softmax hides behind the other's products:
//
//     warpgroup 0   | sums 1, scores 2 | softmax 2        | sums 2, scores 3 | softmax 3        |
//     warpgroup 1   | softmax 1        | sums 1, scores 2 | softmax 2        | sums 2, scores 3 |
//
// It follows softmax.cu and ring.cu. cuda_prefill.py supplies the constants in capitals that are not defined.

constexpr int KEY_SLOTS = PANELS / SLOT_PANELS, VALUE_SLOTS = VALUE_PANELS / SLOT_PANELS;
constexpr int TURN_BARRIER = 1, QUERY_BARRIER = 3;  // two named barriers each, one for either warpgroup

static_assert(QUERIES == 2 * 64, "each warpgroup takes the 64 rows of a product");
static_assert(PANELS % SLOT_PANELS == 0 && VALUE_PANELS % SLOT_PANELS == 0, "keys and values fill whole slots");
static_assert(SLOTS >= KEY_SLOTS + VALUE_SLOTS, "the ring holds all that one turn reads");

struct Memory {
  char queries[2][PANELS][PANEL_BYTES];
  Ring ring;
};
static_assert(sizeof(Memory) <= SHARED_BYTES, "cuda_prefill.py reserves too little shared memory");

DEVICE void stream_panels(Memory& memory, const Job& job, const char* head, Cursor& cursor) {
#pragma unroll 1
  for (int tile = job.first_tile; tile < job.end_tile; tile++) {
#pragma unroll 1
    for (int slot = 0; slot < KEY_SLOTS + VALUE_SLOTS; slot++) {
      const int skipped = slot < KEY_SLOTS ? 0 : job.part * VALUE_SLOTS;
      memory.ring.fill(cursor, head + (long long)tile * TILE_BYTES + (slot + skipped) * SLOT_BYTES);
    }
  }
}

// One warpgroup.
struct Reader : Flash {
  Memory& memory;
  const int side;
  Cursor cursor;
  int held;  // the slot whose products were committed last

  __device__ __forceinline__ void take_turn() const { sync_threads(TURN_BARRIER + side, 256); }
  __device__ __forceinline__ void pass_turn() const { arrive_threads(TURN_BARRIER + 1 - side, 256); }

  __device__ __forceinline__ void request_queries(const Job& job, const unsigned short* queries) const {
#pragma unroll
    for (int panel = 0; panel < PANELS; panel++)
      request_query_panel(memory.queries[side][panel], job, queries, side * 64, panel);
    commit_copies();
  }

  template <int PENDING> __device__ __forceinline__ void release_held() {
    await_products<PENDING>();
    memory.ring.release(held);
  }

  // A slot is released one slot late, so that the tensor cores always have products queued.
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
      const unsigned keys = memory.ring.await(cursor);
#pragma unroll
      for (int step = 0; step < SLOT_PANELS * 4; step++) {
        const int units = step / 4 * PANEL_UNITS + step % 4 * 2;
        if (slot * SLOT_PANELS * 64 + step * 16 < DIM)
          product_by_rows<BFLOAT>(scores, queries + slot * (SLOT_BYTES / 16) + units, keys + units, slot + step > 0);
      }
      close_slot(first_of_turn && slot == 0);
    }
  }

  __device__ __forceinline__ void start_sums() {
#pragma unroll
    for (int slot = 0; slot < VALUE_SLOTS; slot++) {
      const unsigned values = memory.ring.await(cursor);
#pragma unroll
      for (int step = 0; step < TILE / 16; step++) {
#pragma unroll
        for (int panel = 0; panel < SLOT_PANELS; panel++)
          product_by_columns<BFLOAT>(sums[slot * SLOT_PANELS + panel], weights[step],
                                     values + panel * PANEL_UNITS + step * 128);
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

  __device__ __forceinline__ void attend(const Job& job, float score_scale) {
    await_copies<0>();
    publish_writes();
    sync_threads(QUERY_BARRIER + side, 128);
    take_turn();
    start_scores(true);
    end_turn();
    for (int tile = job.first_tile; tile < job.end_tile - 1; tile++) {
      exponentiate(job, tile, score_scale);
      take_turn();
      start_sums();
      start_scores(false);
      end_turn();
    }
  }

  // The last tile is apart so that the next job's queries can be on their way meanwhile.
  __device__ __forceinline__ void finish(const Job& job, float score_scale) {
    exponentiate(job, job.end_tile - 1, score_scale);
    take_turn();
    start_sums();
    end_turn();
  }
};

KERNEL(384, 1)
attend_items(const unsigned short* queries, const char* scratch, const Item* items, const int* lookahead,
             unsigned short* out, float4* carry, int first_head, int heads, int tile_count, int jobs, float score_scale) {
  Memory& memory = *(Memory*)shared_memory;
  const int warpgroup = __shfl_sync(ALL_LANES, threadIdx.x / 128, 0);
  memory.ring.open(8);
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
    queries += first_head * GROUP * DIM;
    out += first_head * GROUP * DIM;
    Reader reader{{}, memory, warpgroup};
    if (warpgroup == 1) reader.pass_turn();
    reader.request_queries(Job(items, blockIdx.x, heads), queries);
    for (int index = blockIdx.x; index < jobs; index += gridDim.x) {
      const Job job(items, index, heads);
      reader.begin(job, lookahead, carry);
      reader.attend(job, score_scale);
      sync_threads(QUERY_BARRIER + warpgroup, 128);
      if (index + gridDim.x < jobs) reader.request_queries(Job(items, index + gridDim.x, heads), queries);
      reader.finish(job, score_scale);
      reader.end(job, out, carry);
    }
    if (warpgroup == 0) reader.take_turn();  // the last one passed
  }
}

// Flash attention over compact rows of 512 dims, on Hopper.
//
// hopper.cu would score all of K twice, once for each part of V. Here one warpgroup scores, and hands its weights to
// two that sum. Nor is K fetched whole: but for its two turned panels it is V, which the ring holds anyway.
//
//     a tile's slots   | K 0, K 4 | V 0, V 1 | V 2, V 3 | V 4, V 5 | V 6, V 7 |
//     scorer           | Q 0, Q 4 |      Q 1 | Q 2, Q 3 |      Q 5 | Q 6, Q 7 |
//     summers                     |       part 0        |       part 1        |
//
// It follows softmax.cu and ring.cu. cuda_prefill.py supplies the constants in capitals that are not defined.

constexpr int TILE_SLOTS = 1 + PANELS / 2;
constexpr int QUERY_BARRIER = 1;

static_assert(DIM == 512 && PARTS == 2 && SLOT_PANELS == 2, "the drawing holds");
static_assert(QUERIES == 64, "all three warpgroups take the same 64 rows");
static_assert(SLOTS >= 2 * TILE_SLOTS, "one tile is scored while another is summed");

struct Memory {
  char queries[4][PANEL_BYTES];  // panels 0, 1, 4 and 5. The scorer's registers hold the others
  Ring ring;
  // From each of the scorer's threads to its like in the summers.
  uint4 weights[TILE / 16][128];
  float2 decays[128], shares[128];
  Barrier weighed, taken;
};
static_assert(sizeof(Memory) <= SHARED_BYTES, "cuda_prefill.py reserves too little shared memory");

DEVICE void stream_panels(Ring& ring, const Job& job, const char* head, Cursor& cursor) {
  const char* tile = head + (long long)job.first_tile * TILE_BYTES;
#pragma unroll 1
  for (int left = job.end_tile - job.first_tile; left > 0; left--, tile += TILE_BYTES) {
    ring.fill(cursor, tile);
#pragma unroll 1
    for (int slot = 0; slot < TILE_SLOTS - 1; slot++) ring.fill(cursor, tile + TILE_BYTES / 2 + slot * SLOT_BYTES);
  }
}

// Starts to copy one panel of the queries, swizzled as the keys are.
DEVICE void request_query_panel(char* target, const Job& job, const unsigned short* queries, int panel) {
  const int thread = threadIdx.x % 128, dim = panel * 64 + thread % 8 * 8;
#pragma unroll
  for (int row = thread / 8; row < 64; row += 16) {
    const unsigned short* source = queries + job.offset(row) + dim;
    copy_async(target + row * 128 + (thread ^ row) % 8 * 16, (const char*)source, true);
  }
}

struct Scorer : Softmax {
  Memory& memory;
  Cursor cursor;
  int parity;
  unsigned held[4][4][4];  // the queries' panels 2, 3, 6 and 7, by step, as `mma` takes them

  DEVICE constexpr bool is_held(int panel) { return panel % 4 >= 2; }
  DEVICE constexpr int place(int panel) { return panel / 4 * 2 + panel % 2; }  // in `held`, or else in memory

  __device__ __forceinline__ void load_queries(const Job& job, const unsigned short* source) {
    sync_threads(QUERY_BARRIER, 128);
#pragma unroll
    for (int panel = 0; panel < PANELS; panel++)
      if (!is_held(panel)) request_query_panel(memory.queries[place(panel)], job, source, panel);
    commit_copies();
#pragma unroll
    for (int q = 0; q < 2; q++) {
      const unsigned* row = (const unsigned*)(source + job.offset(query() + 8 * q)) + threadIdx.x % 4;
#pragma unroll
      for (int unit = 0; unit < DIM / 8; unit++)
        if (is_held(unit / 8)) held[place(unit / 8)][unit / 2 % 4][unit % 2 * 2 + q] = row[unit * 4];
    }
    await_copies<0>();
    publish_writes();
    sync_threads(QUERY_BARRIER, 128);
  }

  __device__ __forceinline__ void score() {
    const int key_slot = cursor.slot;
    const unsigned queries = opaque(shared_address(memory.queries) / 16);
#pragma unroll
    for (int slot = 0; slot < TILE_SLOTS; slot++, cursor.advance()) {
      const unsigned keys = memory.ring.await(cursor);
#pragma unroll
      for (int i = 0; i < 8; i++) {
        const int half = i / 4, step = i % 4, panel = slot ? 2 * (slot - 1) + half : 4 * half;
        if (slot && panel % 4 == 0) continue;  // turned, so V does not stand for it
        const unsigned key = keys + half * PANEL_UNITS + step * 2;
        if (is_held(panel)) product_by_tokens<BFLOAT, false>(scores, held[place(panel)][step], key);
        else product_by_rows<BFLOAT>(scores, queries + place(panel) * PANEL_UNITS + step * 2, key, slot + i > 0);
      }
      commit_products();
      if (slot == 1) {
        await_products<1>();
        memory.ring.release(key_slot);  // the summers release the others
      }
    }
    await_products<0>();
    pin(scores);
  }

  __device__ __forceinline__ void attend(const Job& job, float score_scale) {
    for (int tile = job.first_tile; tile < job.end_tile; tile++) {
      score();
      float decays[2] = {1, 1};
      exponentiate(job, tile, score_scale, [&](int q, float factor) { decays[q] = factor; });
      memory.taken.wait(parity ^= 1);
#pragma unroll
      for (int step = 0; step < TILE / 16; step++)
        memory.weights[step][threadIdx.x] = {weights[step][0], weights[step][1], weights[step][2], weights[step][3]};
      memory.decays[threadIdx.x] = {decays[0], decays[1]};
      if (tile == job.end_tile - 1) memory.shares[threadIdx.x] = {share(0), share(1)};
      __syncwarp();
      memory.weighed.arrive_if(threadIdx.x % 32 == 0);
    }
  }
};

struct Summer : Sums {
  Memory& memory;
  Cursor cursor;  // at the first slot of this part
  int parity;

  __device__ __forceinline__ void add(bool last) {
    const int thread = threadIdx.x % 128;
    memory.weighed.wait(parity);
    parity ^= 1;
    const float2 decays = memory.decays[thread];
    if (__any_sync(ALL_LANES, fminf(decays.x, decays.y) < 1)) {
      decay(0, decays.x);
      decay(1, decays.y);
    }
    unsigned weights[TILE / 16][4];
#pragma unroll
    for (int step = 0; step < TILE / 16; step++) *(uint4*)weights[step] = memory.weights[step][thread];
    __syncwarp();
    memory.taken.arrive_if(!last && thread % 32 == 0);  // after the last tile, the shares are still to be taken

    const int first_slot = cursor.slot;
#pragma unroll
    for (int slot = 0; slot < 2; slot++) {
      cursor.advance(slot);
      const unsigned values = memory.ring.await(cursor);
#pragma unroll
      for (int i = 0; i < 2 * TILE / 16; i++)
        product_by_columns<BFLOAT_VALUES>(sums[2 * slot + i % 2], weights[i / 2], values + i % 2 * PANEL_UNITS + i / 2 * 128);
      commit_products();
    }
    await_products<1>();
    memory.ring.release(first_slot);
    await_products<0>();
    memory.ring.release(cursor.slot);
    cursor.advance(TILE_SLOTS - 1);
#pragma unroll
    for (int panel = 0; panel < VALUE_PANELS; panel++) pin(sums[panel]);
  }

  __device__ __forceinline__ void finish(const Job& job, unsigned short* out, float4* carry) {
    const float2 shares = memory.shares[threadIdx.x % 128];
    __syncwarp();
    memory.taken.arrive_if(threadIdx.x % 32 == 0);
    if (job.suspends) suspend(job, carry);
    else write(job, out, {shares.x, shares.y});
  }
};

KERNEL(512, 1)
attend_items(const unsigned short* queries, const char* scratch, const Item* items, const int* lookahead,
             unsigned short* out, float4* carry, int first_head, int heads, int tile_count, int jobs, float score_scale) {
  Memory& memory = *(Memory*)shared_memory;
  const int warpgroup = __shfl_sync(ALL_LANES, threadIdx.x / 128, 0);
  if (threadIdx.x == 0) {
    memory.weighed.expect_threads(4);  // one of each warp
    memory.taken.expect_threads(8);
  }
  memory.ring.open(4);
  await_inputs();
  // A block takes all the parts of a job.
  const int first = blockIdx.x * PARTS, stride = gridDim.x * PARTS;
  if (warpgroup == 0) {
    grow_registers<136>();
    Scorer scorer{{}, memory};
    for (int index = first; index < jobs; index += stride) {
      const Job job(items, index, heads);
      scorer.load_queries(job, queries + first_head * GROUP * DIM);
      scorer.begin(job, lookahead + job.row(0), carry);
      scorer.attend(job, score_scale);
      if (job.suspends) scorer.suspend(job, carry);
    }
  } else if (warpgroup == 3) {
    shrink_registers<24>();
    Cursor cursor;
    for (int index = first; threadIdx.x == 384 && index < jobs; index += stride) {
      const Job job(items, index, heads);
      stream_panels(memory.ring, job, scratch + (long long)job.head * tile_count * TILE_BYTES, cursor);
    }
  } else {
    grow_registers<176>();
    const int part = warpgroup - 1;
    Summer summer{{}, memory, {1 + 2 * part}};
    for (int index = first + part; index < jobs; index += stride) {
      summer.begin(Job(items, index, heads), carry);
      const Item& item = items[index / PARTS / heads];
      for (int left = item.end_tile - item.first_tile; left > 0; left--) summer.add(left == 1);
      summer.finish(Job(items, index, heads), out + first_head * GROUP * DIM, carry);
    }
  }
}

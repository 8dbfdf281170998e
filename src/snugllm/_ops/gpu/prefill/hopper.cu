// Flash attention on Hopper: what triton_prefill.py computes, with the tensor cores kept busy.
//
// A block stays on its multiprocessor and works through jobs. One warp streams panels of keys and values
// (see panels.cu) into a ring of slots. Two warpgroups of 64 queries each read every slot, and take turns at
// the tensor cores, so that one's softmax hides behind the other's products:
//
//     warpgroup 0   | sums 1, scores 2 | softmax 2        | sums 2, scores 3 | softmax 3        |
//     warpgroup 1   | softmax 1        | sums 1, scores 2 | softmax 2        | sums 2, scores 3 |
//
// During a long job, three spare warps stage the next one's queries, and the turns run on into that with no gap.
// After a short job, the warpgroups stage their own. They also write their own results, unless a job is so long and
// its head so wide that the spare warps had better send them off in bulk copies.
//
// cuda_prefill.py lists the files before this one, and supplies the constants in capitals that are not defined.

constexpr int TURN_BARRIER = 1;  // two named barriers, one for either warpgroup
constexpr int SPARE_WARPS = 3, SPARE_BARRIER = 3;
constexpr int HIDING_TILES = 8;  // hide enough of the time that the spare warps take to stage a job
constexpr int SENDING_TILES = 16;  // also hide the time that they take to send off the job before

static_assert(QUERIES == 2 * 64, "each warpgroup takes the 64 rows of a product");
static_assert(SLOTS >= KEY_SLOTS + VALUE_SLOTS, "the ring holds all that one turn reads");

// Jobs use the stages in turn.
struct Stage {
  Job job;
  int lookahead[QUERIES];  // from the job's first token on
  Barrier ready, used;
  alignas(256) char overhang[256];
  QueryPanels queries;

  // Results take the queries' place, each in one piece. Neighbours lie in different groups of eight, and 16 bytes between
  // the groups put them in different banks. A warp thus overwrites other warps' queries, which their last turn no longer
  // needs. Only the first warpgroup cannot know that of the second, so the overhang keeps it to its own half.
  __device__ __forceinline__ char* result(unsigned query) {
    constexpr int BYTES = VALUE_PANELS * 128;
    return (char*)queries - sizeof overhang + (query / 64 * 8 + query % 8) * (8 * BYTES + 16) + query % 64 / 8 * BYTES;
  }
};
static_assert(sizeof(Stage) - sizeof(QueryPanels) == 1024, "panels begin where the swizzle does");

struct Memory {
  Stage stages[STAGES];
  Ring ring;

  __device__ __forceinline__ Stage& stage(int round) { return stages[round % STAGES]; }

  __device__ __forceinline__ Stage& await_stage(int round) {
    stage(round).ready.wait(round / STAGES % 2);
    return stage(round);
  }
};
static_assert(sizeof(Memory) <= SHARED_BYTES, "cuda_prefill.py reserves too little shared memory");

DEVICE bool hides_staging(const Job& job) { return STAGES > 1 && job.end_tile - job.first_tile >= HIDING_TILES; }

DEVICE bool hides_sending(const Job& job) {
  return STAGES > 1 && DIM == 256 && !job.suspends && job.end_tile - job.first_tile >= SENDING_TILES;
}

// One warpgroup.
struct Reader : Flash {
  Memory& memory;
  const int side;
  Cursor cursor;
  int held;  // the slot whose products were committed last

  __device__ __forceinline__ void take_turn() const { sync_threads(TURN_BARRIER + side, 256); }
  __device__ __forceinline__ void pass_turn() const { arrive_threads(TURN_BARRIER + 1 - side, 256); }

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

  __device__ __forceinline__ void start_scores(int round, bool first_of_turn) {
    const unsigned queries = opaque(shared_address(memory.stage(round).queries[side]) / 16);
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
        if constexpr (SLOT_PANELS == 1) product_by_columns<BFLOAT_VALUES>(sums[slot], weights[step], values + step * 128);
        else product_by_columns<BFLOAT_VALUES>(sums[2 * slot], sums[2 * slot + 1], weights[step], values + step * 128);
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

  __device__ __forceinline__ void leave_results(Stage& stage) const {
    const int lane = threadIdx.x % 32;
    char* result = stage.result(threadIdx.x / 32 * 16 + lane % 16) + lane / 16 * 16;
    const float shares[2] = {share(0), share(1)};
#pragma unroll
    for (int run = 0; run < VALUE_PANELS * 4; run++) {
      const float* eight = &sums[run / 4][run % 4 * 8];
      unsigned words[4];
#pragma unroll
      for (int i = 0; i < 4; i++) words[i] = pack<BFLOAT_OUT>(eight[2 * i] * shares[i % 2], eight[2 * i + 1] * shares[i % 2]);
      store_matrices(result + run * 32, words);
    }
    __syncwarp();
  }

  // Having passed through the stage, a warp's results are written in whole lines.
  __device__ __forceinline__ void write(Stage& stage, const Job& job, unsigned short* out) const {
    const int lane = threadIdx.x % 32, dim = lane % 8 * 8, first_dim = job.part * VALUE_PANELS * 64 + dim;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const int query = threadIdx.x / 32 * 16 + 4 * i + lane / 8;
      const char* source = stage.result(query) + dim * 2;
      unsigned short* target = out + job.offset(query) + first_dim;
#pragma unroll
      for (int panel = 0; panel < VALUE_PANELS; panel++) {
        const bool real = job.has(query) && (DIM % 64 == 0 || first_dim + panel * 64 < DIM);
        store_if<16>(real, target + panel * 64, *(const uint4*)(source + panel * 128));
      }
    }
  }

  // Scores a job's first tile, where the job before has not.
  __device__ __forceinline__ void start(int round, const QuerySource& source) {
    constexpr int ROWS = TEAMS > 4 ? SHARING : 2 * SHARING;
    const int first = __shfl_sync(ALL_LANES, threadIdx.x / 32 * 16, 0);
    Stage& stage = memory.await_stage(round);
    const Job job = stage.job;
    source.stage<ROWS>(stage.queries, job, first, first + 16, TEAMS * ROWS);
    take_turn();
    start_scores(round, true);
    end_turn();
  }

  // Returns whether the last turn has also scored the next job's first tile.
  __device__ __forceinline__ bool attend(int round, bool more, float score_scale, unsigned short* out, float4* carry) {
    Stage& stage = memory.stage(round);
    const Job job = stage.job;
    begin(job, stage.lookahead, carry);
    for (int tile = job.first_tile; tile < job.end_tile - 1; tile++) {
      exponentiate(job, tile, score_scale);
      take_turn();
      start_sums();
      start_scores(round, false);
      end_turn();
    }
    exponentiate(job, job.end_tile - 1, score_scale);
    const bool runs_on = more && hides_staging(job);
    if (runs_on) {
      memory.await_stage(round + 1);
      take_turn();
      start_sums();
      start_scores(round + 1, false);
      end_turn();
    } else {
      take_turn();
      start_sums();
      end_turn();
    }
    if (job.suspends) {
      suspend(job, carry);
    } else {
      leave_results(stage);
      if (hides_sending(job)) publish_writes();
      else write(stage, job, out);
      __syncwarp();
    }
    stage.used.arrive_if(threadIdx.x % 32 == 0);
    return runs_on;
  }
};

// A spare warp's share of what is left of a job. Then the stage is free.
DEVICE void send_results(Memory& memory, int round, unsigned short* out, int warp) {
  Stage& stage = memory.stage(round);
  stage.used.wait(round / STAGES % 2);
  const Job job = stage.job;
  if (hides_sending(job)) {
#pragma unroll 1
    for (int query = warp * 32 + threadIdx.x % 32; query < QUERIES; query += SPARE_WARPS * 32)
      if (job.has(query)) copy_out(out + job.offset(query), stage.result(query), DIM * 2);
    await_copies_out();
  }
  sync_threads(SPARE_BARRIER, SPARE_WARPS * 32);
}

// A spare warp's share of what a job needs before it begins.
DEVICE void prepare(Stage& stage, const Job& job, const QuerySource& source, const int* lookahead, int warp, bool with_queries) {
  const int thread = warp * 32 + threadIdx.x % 32, tokens = job.token(QUERIES - 1) - job.token(0) + 1;
  if (thread == 0) stage.job = job;
#pragma unroll 1
  for (int token = thread; token < tokens; token += SPARE_WARPS * 32) {
    if (!with_queries) source.prefetch_row(job, job.row(0) + token);  // the warpgroups will wait for them
    if (WINDOW) stage.lookahead[token] = lookahead[job.row(0) + token];
  }
  __syncwarp();
  constexpr int STRIDE = TEAMS * SHARING;
  if (with_queries) source.stage<SHARING>(stage.queries, job, warp * STRIDE, QUERIES, SPARE_WARPS * STRIDE);
  __syncwarp();
  stage.ready.arrive_if(thread % 32 == 0);
}

// This block's job in a round. Jobs get ever shorter, so every other round deals them backwards.
DEVICE int job_index(int round) { return round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x); }

KERNEL(384, 1)
attend_items(const unsigned short* queries, const char* rows, const Item* items, const int* lookahead,
             unsigned short* out, float4* carry, int first_head, int heads, int tile_count, int jobs, float score_scale,
             int row_stride, const unsigned short* norm, const float* rope, float eps,
             const Tile* tiles, const int* table, int table_stride, int slab_rows, const __grid_constant__ TensorMap map) {
  Memory& memory = *(Memory*)shared_memory;
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
  const QuerySource source{queries + first_head * GROUP * DIM, norm, rope, row_stride, eps};
  out += first_head * GROUP * DIM;
  if (threadIdx.x < STAGES) {
    memory.stages[threadIdx.x].ready.expect_threads(SPARE_WARPS);  // one of each warp
    memory.stages[threadIdx.x].used.expect_threads(8);
  }
  memory.ring.open(8);
  if (IN_PLACE) await_inputs();  // otherwise the kernel before only fills the scratch, and the queries are settled
  if (warp < 8) {
    grow_registers<208>();
    Reader reader{{}, memory, warp / 4};
    if (reader.side == 1) reader.pass_turn();
    for (int round = 0; job_index(round) < jobs;) {
      reader.start(round, source);
      for (bool scored = true; scored; round++)
        scored = reader.attend(round, job_index(round + 1) < jobs, score_scale, out, carry);
    }
    if (reader.side == 0) reader.take_turn();  // the last one passed
  } else {
    shrink_registers<88>();
    if (warp == 8) {
      if (!IN_PLACE) await_inputs();
      const CacheRows cache{rows, map, table, table_stride, slab_rows};
      Cursor cursor;
      for (int round = 0; (IN_PLACE || threadIdx.x == 256) && job_index(round) < jobs; round++) {
        const Job job(items, job_index(round), heads);
        if (IN_PLACE) cache.stream(memory.ring, cursor, job, tiles, first_head + job.head);
        else stream_scratch(memory.ring, cursor, job, rows + (long long)job.head * tile_count * TILE_BYTES);
      }
    } else {
      bool hidden = false;
      for (int round = 0; round < STAGES || job_index(round - STAGES) < jobs; round++) {
        if (round >= STAGES) send_results(memory, round - STAGES, out, warp - 9);
        if (job_index(round) >= jobs) continue;
        const Job job(items, job_index(round), heads);
        prepare(memory.stage(round), job, source, lookahead, warp - 9, hidden);
        hidden = hides_staging(job);
      }
    }
  }
}

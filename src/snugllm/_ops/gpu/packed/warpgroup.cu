// Dozens to thousands of tokens times a quantized matrix, on Hopper.
//
// The roles are swapped from the usual product: the weights are wgmma's left operand, which may come from registers,
// so they are unpacked there and never written back. The tokens are its right operand, in shared memory.
//
//   warpgroup 0         copies ROWS x DEPTH weights and TOKENS x DEPTH inputs into a stage    waits for `empty`
//   warpgroups 1, 2...  each unpack ROW_TILES x 64 of the rows, and multiply them              wait for `full`
//
// A block stays for the whole product and takes one job after another, so that the ring fills for the next job while
// the last one's sums are written. A lane's 16 bytes are neighbours in their row, but wgmma deals a row's columns to
// the four lanes of a quad in turn. So warpgroup.py has shuffled the inputs' columns to match.
//
// It follows weights.cu and outputs.cu. warpgroup.py supplies the constants in capitals that are not defined there.

constexpr int THREADS = (1 + WARPGROUPS) * 128;
constexpr int ROW_STAGES = (INPUTS + DEPTH - 1) / DEPTH;
constexpr int INPUT_BYTES = ROW_STAGES * DEPTH * 2;  // of a token, which is padded with zeros
constexpr int STEP_PRODUCTS = STEP / 16;
constexpr int COPIER_REGISTERS = WARPGROUPS < 4 ? 56 : TOKENS > 64 ? 32 : 48;
constexpr int FIRST_REGISTERS = 65536 / THREADS / 8 * 8;
constexpr int MULTIPLIER_REGISTERS = (FIRST_REGISTERS + (FIRST_REGISTERS - COPIER_REGISTERS) / WARPGROUPS) / 8 * 8;

static_assert(ROWS == WARPGROUPS * ROW_TILES * 64 && COPIERS == 128 && WARPGROUPS >= 2);
static_assert(TOKENS % 16 == 0 && TOKENS <= 128, "each pass of the copiers takes 16 tokens");
static_assert(DEPTH % 64 == 0, "inputs lie in swizzled rows of 128 bytes");
static_assert(STEP_PRODUCTS % BATCH == 0, "a step's products are started BATCH at a time");

struct Route { int pair; float share; };

struct Memory {
  uint4 inputs[STAGES][DEPTH / 64][TOKENS][8];
  WeightTile weights[STAGES];
  Barrier full[STAGES], empty[STAGES];
  Route routes[EXPERTS ? 2 * WARPGROUPS : 1][TOKENS];  // a warpgroup's two lists take turns
  int tile_ends[EXPERTS + 1], counts[EXPERTS + 1];     // where each expert's token tiles end, and its pairs
};
static_assert(sizeof(Memory) <= SHARED_BYTES, "warpgroup.py reserves too little shared memory");

// A tile of tokens times a block of rows, over some of the columns.
struct Job {
  int expert, row_block;
  int first_token, count;  // for an expert, on its roster
  int first_stage, end_stage;
  int split;  // -1 where the job has all the columns
};

// This block's jobs. In a dense product, the row blocks from `whole_blocks` on are each cut into `splits` jobs.
struct Jobs {
  const Memory& memory;
  int tokens, whole_blocks, splits;
  int index = blockIdx.x, expert = 0;

  __device__ __forceinline__ bool next(Job& job) {
    const bool found = EXPERTS ? of_expert(job) : dense(job);
    index += gridDim.x;
    return found;
  }

  __device__ __forceinline__ bool dense(Job& job) const {
    const int tiles = (tokens + TOKENS - 1) / TOKENS, first_token = index % tiles * TOKENS, block = index / tiles;
    job = {0, block, first_token, min(tokens - first_token, TOKENS), 0, ROW_STAGES, -1};
    if (block >= whole_blocks) {
      job.row_block = whole_blocks + (block - whole_blocks) / splits;
      job.split = (block - whole_blocks) % splits;
      job.first_stage = job.split * ROW_STAGES / splits;
      job.end_stage = (job.split + 1) * ROW_STAGES / splits;
    }
    return job.row_block < ROW_BLOCKS;
  }

  __device__ __forceinline__ bool of_expert(Job& job) {
    const int tile = index / ROW_BLOCKS;
    if (tile >= memory.tile_ends[EXPERTS ? EXPERTS - 1 : 0]) return false;
    while (tile >= memory.tile_ends[expert]) expert++;
    const int first_token = (tile - (expert ? memory.tile_ends[expert - 1] : 0)) * TOKENS;
    job = {expert, index % ROW_BLOCKS, first_token, min(memory.counts[expert] - first_token, TOKENS), 0, ROW_STAGES, -1};
    return true;
  }
};

// A place in the ring, and the parity of the laps that led there.
struct Cursor {
  int stage = 0, lap = 0;

  __device__ __forceinline__ void advance() {
    if (++stage == STAGES) stage = 0, lap ^= 1;
  }
};

DEVICE void copy_jobs(Memory& memory, Jobs jobs, const char* inputs, const Tables& tables, const int* rosters) {
  const int own_token = threadIdx.x / 8, own_unit = threadIdx.x % 8;
  Job job;
  bool found = jobs.next(job);

  // A dense matrix does not depend on the kernel before, so its first stages are asked for while that still runs.
  int early = 0;
  if (!EXPERTS) {
    const Weights weights(tables, 0, job.row_block);
    for (; found && early < min(STAGES, job.end_stage - job.first_stage); early++)
      weights.copy(memory.weights[early], (job.first_stage + early) * DEPTH);
    await_inputs();
  }

  for (Cursor at; found; found = jobs.next(job)) {
    const Weights weights(tables, job.expert, job.row_block);
    unsigned sources[TOKENS / 16];  // in units
#pragma unroll
    for (int pass = 0; pass < TOKENS / 16; pass++) {
      const int place = job.first_token + min(pass * 16 + own_token, job.count - 1);
      const unsigned token = EXPERTS ? rosters[job.expert * jobs.tokens + place] / PAIRS_PER_INPUT : place;
      sources[pass] = token * (INPUT_BYTES / 16) + own_unit;
    }
#pragma unroll 1
    for (int stage = job.first_stage; stage < job.end_stage; stage++, early--, at.advance()) {
      memory.empty[at.stage].wait(at.lap ^ 1);
      if (early <= 0) weights.copy(memory.weights[at.stage], stage * DEPTH);
#pragma unroll
      for (int pass = 0; pass < TOKENS / 16; pass++) {
        const int token = pass * 16 + own_token;
        if (token >= job.count) continue;  // whatever lies there only reaches sums that nobody reads
        const char* source = inputs + (sources[pass] + stage * (DEPTH / 8)) * 16ull;
#pragma unroll
        for (int part = 0; part < DEPTH / 64; part++)
          copy_async((char*)&memory.inputs[at.stage][part][token][own_unit ^ own_token % 8], source + part * 128, true);
      }
      arrive_after_copies(memory.full[at.stage]);
    }
  }
  commit_copies();
  await_copies<0>();
}

// A lane's two rows of the tile are a gate and its up row, or else two neighbours. `slot` numbers these couples.
DEVICE int row_of(int slot, int half) { return ACTIVATION ? slot + half * TILE_OUTPUTS : 2 * slot + half; }

using Sums = float[ROW_TILES][TOKENS / 2];

// The next batch is unpacked while the last is multiplied. `release` is called once all earlier stages are done with.
template <class Release> DEVICE void multiply(Sums& sums, const Memory& memory, int stage, int slot, int lane, Release release) {
  const unsigned inputs = shared_address(memory.inputs[stage]) / 16;
#pragma unroll
  for (int step = 0; step < DEPTH / STEP; step++) {
    Codes codes[ROW_TILES][2];
#pragma unroll
    for (int i = 0; i < 2 * ROW_TILES; i++)
      codes[i / 2][i % 2].load(memory.weights[stage], row_of(slot + i / 2 * 8, i % 2), step * 4 + lane % 4);
#pragma unroll
    for (int first = 0; first < STEP_PRODUCTS; first += BATCH) {
      unsigned weights[BATCH * ROW_TILES][4];
#pragma unroll
      for (int i = 0; i < BATCH * ROW_TILES; i++) unpack(weights[i], codes[i % ROW_TILES], first + i / ROW_TILES);
#pragma unroll
      for (int i = 0; i < BATCH * ROW_TILES; i++) pin_operand(weights[i]);
      begin_products();
#pragma unroll
      for (int i = 0; i < BATCH * ROW_TILES; i++) {
        const int k = step * STEP_PRODUCTS + first + i / ROW_TILES;
        product_by_tokens<BFLOAT>(sums[i % ROW_TILES], weights[i], inputs + k / 4 * TOKENS * 8 + k % 4 * 2);
      }
      commit_products();
      await_products<1>();
      if (step == 0 && first == 0) release();
    }
  }
}

// Where the sums go. Those of split jobs are float32 [splits, tokens, rows from `whole_blocks` on], for splits.py.
struct Outputs {
  unsigned short* out;
  float* partial;
  const float* shares;
};

// Calls `write(real, tile, token, first, second)` with each couple of sums that this lane holds.
template <class Write> DEVICE void for_sums(const Sums& sums, const float (&scales)[ROW_TILES][2], const Job& job, int output, int lane, Write write) {
#pragma unroll
  for (int i = 0; i < ROW_TILES * TOKENS / 4; i++) {
    const int tile = i % ROW_TILES, column = i / ROW_TILES, cell = column / 2 * 4 + column % 2;
    const int token = column / 2 * 8 + lane % 4 * 2 + column % 2;
    const bool real = token < job.count && (OUTPUTS % TILE_OUTPUTS == 0 || output + row_of(tile * 8, 0) < OUTPUTS);
    write(real, tile, token, sums[tile][cell] * scales[tile][0], sums[tile][cell + 2] * scales[tile][1]);
  }
}

DEVICE void write_sums(const Sums& sums, const float (&scales)[ROW_TILES][2], const Outputs& outputs, const Jobs& jobs,
                       const Job& job, const Route* routes, int slot, int lane) {
  const int output = job.row_block * TILE_OUTPUTS + row_of(slot, 0);
  if (job.split >= 0) {
    const int width = (ROW_BLOCKS - jobs.whole_blocks) * ROWS;
    float* partial = outputs.partial + (job.split * jobs.tokens + job.first_token) * width + (job.row_block - jobs.whole_blocks) * ROWS;
    for_sums(sums, scales, job, output, lane, [&](bool real, int tile, int token, float first, float second) {
      if (real) *(float2*)(partial + token * width + 2 * (slot + tile * 8)) = {first, second};
    });
    return;
  }
  unsigned short* out = outputs.out + (EXPERTS ? 0 : (long long)job.first_token * OUTPUTS) + output;
  for_sums(sums, scales, job, output, lane, [&](bool real, int tile, int token, float first, float second) {
    const Route route = EXPERTS ? routes[token] : Route{token, 1};
    const unsigned y = ACTIVATION ? narrow(activate(first) * second, 0) : narrow(first * route.share, second * route.share);
    unsigned short* target = out + (long long)route.pair * OUTPUTS + row_of(tile * 8, 0);
    if (real && ACTIVATION) *target = y;
    else if (real) *(unsigned*)target = y;
  });
}

DEVICE void multiply_jobs(Memory& memory, Jobs jobs, const Tables& tables, const Outputs& outputs, const int* rosters, int warp) {
  const int lane = threadIdx.x % 32, member = threadIdx.x % 128, warpgroup = warp / 4;
  const int slot = warp * ROW_TILES * 8 + lane / 4;
  if (!EXPERTS) await_inputs();
  Cursor at;
  Job job;
  for (int turn = 0; uniform(jobs.next(job)); turn ^= 1) {
    // What the sums need at the end is asked for now.
    const Weights weights(tables, job.expert, job.row_block);
    float scales[ROW_TILES][2];
#pragma unroll
    for (int i = 0; i < 2 * ROW_TILES; i++) scales[i / 2][i % 2] = weights.row_scale(row_of(slot + i / 2 * 8, i % 2));
    Route route = {};
    if (EXPERTS && member < job.count) {
      route.pair = rosters[job.expert * jobs.tokens + job.first_token + member];
      if (!ACTIVATION) route.share = outputs.shares[route.pair];
    }

    Sums sums = {};
    int previous = -1;
    at.stage = uniform(at.stage);
    const auto release = [&] { memory.empty[previous < 0 ? 0 : previous].arrive_if(previous >= 0 && lane == 0); };
#pragma unroll
    for (int tile = 0; tile < ROW_TILES; tile++) pin_sums(sums[tile]);
#pragma unroll 1
    for (int left = uniform(job.end_stage - job.first_stage); left > 0; left--, at.advance()) {
      memory.full[at.stage].wait(at.lap);
      multiply(sums, memory, at.stage, slot, lane, release);
      previous = at.stage;
    }
    await_products<0>();
#pragma unroll
    for (int tile = 0; tile < ROW_TILES; tile++) pin_sums(sums[tile]);
    release();

    Route* routes = memory.routes[EXPERTS ? 2 * warpgroup + turn : 0];
    if (EXPERTS) {
      if (member < TOKENS) routes[member] = route;
      sync_threads(1 + warpgroup, 128);
    }
    write_sums(sums, scales, outputs, jobs, job, routes, slot, lane);
  }
}

DEVICE void count_tiles(Memory& memory, const int* counts, int lane) {
  int before = 0;
#pragma unroll 4
  for (int first = 0; first < EXPERTS; first += 32) {
    const int expert = min(first + lane, EXPERTS), count = expert < EXPERTS ? counts[expert] : 0;
    const int end = before + running_sum((count + TOKENS - 1) / TOKENS, lane);
    memory.tile_ends[expert] = end;
    memory.counts[expert] = count;
    before = __shfl_sync(ALL_LANES, end, 31);
  }
}

// With EXPERTS, `out` has a row for each pair.
KERNEL(THREADS, 1)
warpgroup_product(const char* inputs, Tables tables, unsigned short* out, float* partial, int tokens, int whole_blocks, int splits,
                  const int* rosters, const int* counts, const float* shares) {
  Memory& memory = *(Memory*)shared_memory;
  const int warp = uniform(threadIdx.x / 32);
  if (threadIdx.x < STAGES) {
    memory.full[threadIdx.x].expect_threads(COPIERS);
    memory.empty[threadIdx.x].expect_threads(4 * WARPGROUPS);
  }
  if (EXPERTS) {
    await_inputs();
    if (warp == 0) count_tiles(memory, counts, threadIdx.x);
  }
  __syncthreads();

  const Jobs jobs{memory, tokens, whole_blocks, splits};
  if (warp < 4) {
    shrink_registers<COPIER_REGISTERS>();
    copy_jobs(memory, jobs, inputs, tables, rosters);
  } else {
    grow_registers<MULTIPLIER_REGISTERS>();
    multiply_jobs(memory, jobs, tables, {out, partial, shares}, rosters, warp - 4);
  }
}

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
// the four lanes of a quad in turn. So inputs.py has shuffled the inputs' columns to match.
//
// With EIGHT_BIT, both operands are e4m3 codes. Two of them pass for a plain 16-bit number, all the way to wgmma.
//
// It follows weights.cu and outputs.cu. warpgroup.py supplies the constants in capitals that are not defined there.

constexpr int THREADS = (1 + WARPGROUPS) * 128;
constexpr int ROW_STAGES = (INPUTS + DEPTH - 1) / DEPTH;
constexpr int INPUT_BYTES = ROW_STAGES * DEPTH * 2;  // of a token, which is padded with zeros
constexpr int STEP_PRODUCTS = STEP / 16;
constexpr int BAND = 16;  // token tiles that go through all the rows together, while they stay in the L2 cache

// Every thread starts with REGISTERS. The copiers hand over what they can spare.
constexpr int COPIER_REGISTERS = 56;
constexpr int MULTIPLIER_REGISTERS = (REGISTERS + (REGISTERS - COPIER_REGISTERS) / WARPGROUPS) / 8 * 8;

static_assert(ROWS == WARPGROUPS * ROW_TILES * 64 && COPIERS == 128 && WARPGROUPS >= 2);
static_assert(TOKENS % (EXPERTS ? 16 : 8) == 0 && TOKENS <= 128, "the copiers gather 16 tokens in each pass");
static_assert(DEPTH % 64 == 0, "inputs lie in swizzled rows of 128 bytes");
static_assert(STEP_PRODUCTS % BATCH == 0, "a step's products are started BATCH at a time");

// The row of `out` that a token's sums go to, and what they are multiplied by.
struct Route { int pair; float factor; };
constexpr bool ROUTED = EXPERTS || EIGHT_BIT;

struct Memory {
  uint4 inputs[STAGES][DEPTH / 64][TOKENS][8];
  WeightTile weights[STAGES];
  Barrier full[STAGES], empty[STAGES];
  Route routes[ROUTED ? 2 * WARPGROUPS : 1][TOKENS];   // a warpgroup's two lists take turns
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
    const int blocks = whole_blocks + (ROW_BLOCKS - whole_blocks) * splits;
    const int first_tile = index / (BAND * blocks) * BAND, place = index - first_tile * blocks;
    const int tiles = min((tokens + TOKENS - 1) / TOKENS - first_tile, BAND);
    if (place >= tiles * blocks) return false;
    const int first_token = (first_tile + place % tiles) * TOKENS, block = place / tiles;
    job = {0, block, first_token, min(tokens - first_token, TOKENS), 0, ROW_STAGES, -1};
    if (block >= whole_blocks) {
      job.row_block = whole_blocks + (block - whole_blocks) / splits;
      job.split = (block - whole_blocks) % splits;
      job.first_stage = job.split * ROW_STAGES / splits;
      job.end_stage = (job.split + 1) * ROW_STAGES / splits;
    }
    return true;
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

// What the TMA copies: the codes if they are BOXED_CODES, and a dense product's inputs.
struct Maps { const TensorMap &codes, &inputs; };

DEVICE void copy_weights(Memory& memory, int stage, const Weights& weights, const Maps& maps, const Job& job, int column, bool read_once) {
  weights.copy(memory.weights[stage], column);
  if (!BOXED_CODES || threadIdx.x != 0) return;
#pragma unroll
  for (int box = 0; box < STACK * ROW_UNITS / BOX_UNITS; box++) {
    const int row = (job.expert * STACK + box % STACK) * OUTPUTS + weights.first_output, unit = column / LANE_CODES + box / STACK * BOX_UNITS;
    uint4* target = memory.weights[stage].codes + box * TILE_OUTPUTS * BOX_UNITS;
    copy_box(memory.full[stage], target, maps.codes, row, unit * 8, TILE_OUTPUTS * BOX_UNITS * 16, read_once);
  }
}

// Each copier arrives when its own copies have landed. The first also arrives for the boxes that it asked for.
DEVICE void arrive_at(Barrier& full) {
  full.arrive_if(threadIdx.x == 0);
  arrive_after_copies(full);
}

DEVICE void copy_dense_jobs(Memory& memory, Jobs jobs, const Tables& tables, const Maps& maps) {
  const bool read_once = jobs.tokens <= TOKENS;
  Job job;
  bool found = jobs.next(job);

  // The matrix does not depend on the kernel before, so its first stages are asked for while that still runs.
  int early = 0;
  for (; found && early < min(EARLY_STAGES, job.end_stage - job.first_stage); early++)
    copy_weights(memory, early, Weights(tables, 0, job.row_block), maps, job, (job.first_stage + early) * DEPTH, read_once);
  await_inputs();

  for (Cursor at; found; found = jobs.next(job)) {
    const Weights weights(tables, 0, job.row_block);
#pragma unroll 1
    for (int stage = job.first_stage; stage < job.end_stage; stage++, early--, at.advance()) {
      memory.empty[at.stage].wait(at.lap ^ 1);
      if (early <= 0) copy_weights(memory, at.stage, weights, maps, job, stage * DEPTH, read_once);
      if (threadIdx.x == 0) {
#pragma unroll
        for (int part = 0; part < DEPTH / 64; part++)
          copy_box(memory.full[at.stage], memory.inputs[at.stage][part], maps.inputs, job.first_token, stage * DEPTH + part * 64, TOKENS * 128, false);
      }
      arrive_at(memory.full[at.stage]);
    }
  }
}

// An expert's tokens lie anywhere, so the threads gather them.
DEVICE void copy_expert_jobs(Memory& memory, Jobs jobs, const char* inputs, const Tables& tables, const Maps& maps, const int* rosters) {
  const int own_token = threadIdx.x / 8, own_unit = threadIdx.x % 8;
  Job job;
  for (Cursor at; jobs.next(job);) {
    const Weights weights(tables, job.expert, job.row_block);
    unsigned sources[TOKENS / 16];  // in units
#pragma unroll
    for (int pass = 0; pass < TOKENS / 16; pass++) {
      const int place = job.first_token + min(pass * 16 + own_token, job.count - 1);
      sources[pass] = unsigned(rosters[job.expert * jobs.tokens + place] / PAIRS_PER_INPUT) * (INPUT_BYTES / 16) + own_unit;
    }
#pragma unroll 1
    for (int stage = 0; stage < ROW_STAGES; stage++, at.advance()) {
      memory.empty[at.stage].wait(at.lap ^ 1);
      copy_weights(memory, at.stage, weights, maps, job, stage * DEPTH, false);
#pragma unroll
      for (int pass = 0; pass < TOKENS / 16; pass++) {
        const int token = pass * 16 + own_token;
        if (token >= job.count) continue;  // whatever lies there only reaches sums that nobody reads
        const char* source = inputs + (sources[pass] + stage * (DEPTH / 8)) * 16ull;
#pragma unroll
        for (int part = 0; part < DEPTH / 64; part++)
          copy_async((char*)&memory.inputs[at.stage][part][token][own_unit ^ own_token % 8], source + part * 128, true);
      }
      arrive_at(memory.full[at.stage]);
    }
  }
}

// A lane's two rows of a product are a gate and its up row, or else two neighbours. `slot` numbers these couples.
// A lane has ROW_TILES slots in a run, so that it writes neighbouring outputs.
DEVICE int row_of(int slot, int half) { return ACTIVATION ? slot + half * TILE_OUTPUTS : 2 * slot + half; }
static_assert(QUAD_ROWS == 2 * ROW_TILES / STACK && ROW_TILES <= 2);

using Sums = float[ROW_TILES][TOKENS / 2];

// The next batch is unpacked while the last is multiplied. `release` is called once all earlier stages are done with.
template <class Release> DEVICE void multiply(Sums& sums, const Memory& memory, int stage, int slot, int lane, Release release) {
  const unsigned inputs = shared_address(memory.inputs[stage]) / 16;
#pragma unroll
  for (int step = 0; step < DEPTH / STEP; step++) {
    Codes codes[ROW_TILES][2];
#pragma unroll
    for (int i = 0; i < 2 * ROW_TILES; i++)
      codes[i / 2][i % 2].load(memory.weights[stage], row_of(slot + i / 2, i % 2), step * 4 + lane % 4);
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
        product_by_tokens<BFLOAT, EIGHT_BIT>(sums[i % ROW_TILES], weights[i], inputs + k / 4 * TOKENS * 8 + k % 4 * 2);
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
  const float *input_scales, *shares;
};

using RowScales = float[2 * ROW_TILES];

// Calls `write(real, route, y)` for each of a lane's tokens, with the finished sums of its slots.
template <class Write> DEVICE void for_tokens(const Sums& sums, const RowScales& scales, const Job& job, const Route* routes, int lane, Write write) {
#pragma unroll
  for (int column = 0; column < TOKENS / 4; column++) {
    const int token = column / 2 * 8 + lane % 4 * 2 + column % 2, cell = column / 2 * 4 + column % 2;
    const Route route = ROUTED ? routes[token] : Route{job.first_token + token, 1};
    float y[2 * ROW_TILES];
#pragma unroll
    for (int i = 0; i < 2 * ROW_TILES; i++) y[i] = sums[i / 2][cell + i % 2 * 2] * (scales[i] * route.factor);
    write(token < job.count, route.pair, y);
  }
}

DEVICE void write_sums(const Sums& sums, const RowScales& scales, const Outputs& outputs, const Jobs& jobs, const Job& job,
                       const Route* routes, int slot, int lane) {
  slot = opaque(slot), lane = opaque(lane);  // or the addresses below are kept in registers all through the products
  const int output = job.row_block * TILE_OUTPUTS + row_of(slot, 0);
  if (OUTPUTS % TILE_OUTPUTS && output >= OUTPUTS) return;
  if (job.split >= 0) {
    const int width = (ROW_BLOCKS - jobs.whole_blocks) * ROWS;
    float* partial = outputs.partial + job.split * jobs.tokens * width + (job.row_block - jobs.whole_blocks) * ROWS + 2 * slot;
    for_tokens(sums, scales, job, routes, lane, [&](bool real, int token, const float (&y)[2 * ROW_TILES]) {
      const float* last = y + 2 * ROW_TILES - 2;
      store_if<8 * ROW_TILES>(real, partial + token * width, {__float_as_uint(y[0]), __float_as_uint(y[1]), __float_as_uint(last[0]), __float_as_uint(last[1])});
    });
    return;
  }
  for_tokens(sums, scales, job, routes, lane, [&](bool real, int pair, const float (&y)[2 * ROW_TILES]) {
    const float* last = y + 2 * ROW_TILES - 2;  // the same couple, if there is only one
    const uint4 words = ACTIVATION ? uint4{narrow(activate(y[0]) * y[1], activate(last[0]) * last[1])}
                                   : uint4{narrow(y[0], y[1]), narrow(last[0], last[1])};
    store_if<2 * QUAD_ROWS>(real, outputs.out + output + (long long)pair * OUTPUTS, words);
  });
}

DEVICE void multiply_jobs(Memory& memory, Jobs jobs, const Tables& tables, const Outputs& outputs, const int* rosters, int warp) {
  const int lane = threadIdx.x % 32, member = threadIdx.x % 128, warpgroup = warp / 4;
  // Two quads read together. In a swizzled box, they use different banks if their rows are 4 apart.
  constexpr int APART = BOXED_CODES && BOX_UNITS == 8 ? 4 / QUAD_ROWS : 1;
  const int quad = lane / 4, slot = (warp * 8 + quad / (2 * APART) * 2 * APART + quad % 2 * APART + quad / 2 % APART) * ROW_TILES;
  if (!EXPERTS) await_inputs();
  Cursor at;
  Job job;
  for (int turn = 0; uniform(jobs.next(job)); turn ^= 1) {
    // What the sums need at the end is asked for ahead, and each load only once its address has arrived.
    const Weights weights(tables, job.expert, job.row_block);
    RowScales scales;
#pragma unroll
    for (int i = 0; i < 2 * ROW_TILES; i++) scales[i] = weights.row_scale(row_of(slot + i / 2, i % 2));
    const int place = job.first_token + min(member, job.count - 1);
    const int pair = EXPERTS ? rosters[job.expert * jobs.tokens + place] : place;
    float input_scale = 1, share = 1;

    Sums sums = {};
    int previous = -1;
    at.stage = uniform(at.stage);
    const auto release = [&] { memory.empty[previous < 0 ? 0 : previous].arrive_if(previous >= 0 && lane == 0); };
#pragma unroll
    for (int tile = 0; tile < ROW_TILES; tile++) pin_sums(sums[tile]);
#pragma unroll 1
    for (int left = uniform(job.end_stage - job.first_stage); left > 0; left--, at.advance()) {
      if (EIGHT_BIT && left == 1) input_scale = outputs.input_scales[opaque(pair) / PAIRS_PER_INPUT];
      if (EXPERTS && !ACTIVATION && left == 1) share = outputs.shares[opaque(pair)];
      memory.full[at.stage].wait(at.lap);
      multiply(sums, memory, at.stage, slot, lane, release);
      previous = at.stage;
    }
    await_products<0>();
#pragma unroll
    for (int tile = 0; tile < ROW_TILES; tile++) pin_sums(sums[tile]);
    release();

    Route* routes = memory.routes[ROUTED ? 2 * warpgroup + turn : 0];
    if (ROUTED) {
      if (member < TOKENS) routes[member] = {pair, input_scale * share};
      sync_threads(1 + warpgroup, 128);
    }
    write_sums(sums, scales, outputs, jobs, job, routes, slot, lane);
    __syncwarp();  // only a warp that is known to be together keeps wgmma's descriptors in its own registers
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
KERNEL_WITH_REGISTERS(REGISTERS)
warpgroup_product(const char* inputs, const float* input_scales, Tables tables, unsigned short* out, float* partial, int tokens,
                  int whole_blocks, int splits, const int* rosters, const int* counts, const float* shares,
                  const __grid_constant__ TensorMap code_map, const __grid_constant__ TensorMap input_map) {
  Memory& memory = *(Memory*)shared_memory;
  const int warp = uniform(threadIdx.x / 32);
  if (threadIdx.x < STAGES) {
    memory.full[threadIdx.x].expect_threads(COPIERS + 1);
    memory.empty[threadIdx.x].expect_threads(4 * WARPGROUPS);
  }
  if (EXPERTS) {
    await_inputs();
    if (warp == 0) count_tiles(memory, counts, threadIdx.x);
  }
  publish_writes();
  __syncthreads();

  const Jobs jobs{memory, tokens, whole_blocks, splits};
  if (warp < 4) {
    shrink_registers<COPIER_REGISTERS>();
    if (EXPERTS) copy_expert_jobs(memory, jobs, inputs, tables, {code_map, input_map}, rosters);
    else copy_dense_jobs(memory, jobs, tables, {code_map, input_map});
    commit_copies();
    await_copies<0>();
  } else {
    grow_registers<MULTIPLIER_REGISTERS>();
    multiply_jobs(memory, jobs, tables, {out, partial, input_scales, shares}, rosters, warp - 4);
  }
}

// Attends for 40 columns at once, on Hopper: a token and its drafts, for all the heads that share a KV head.
//
// With warp.cu, every 8 columns would fetch and mask the same codes again. Here a plane is masked once, for a
// warpgroup product whose second operand has all the columns, in shared memory. Tiles come in *rounds* of four:
//
//     copiers    | round 4, 5 ...   each warp one tile
//     scorers    | round 3          each warp one tile: its scores, and its weights under peaks that all eight share
//     scorers    | round 2          two warpgroups take turns, so that one multiplies while the other weighs
//     summers    | round 1          each warp a quarter of the dims, for all four tiles

constexpr unsigned SIXTEENTHS = 0x2c002c00;  // two float16
constexpr int WORKERS_BARRIER = 1, ALL_SCORERS_BARRIER = 2, FIRST_SCORERS_BARRIER = 3;

static_assert(THREADS == 4 * 128, "a warpgroup copies, two score and one sums");
static_assert(TEAM == 1 && WARP_DIMS * 4 == VALUE_DIM, "a scorer reads whole rows, and a summer a quarter");
static_assert(KEY_DIM % 64 == 0 && WARP_DIMS % 64 == 0, "products come in whole batches");
static_assert(STAGES >= 2, "one round is on its way while another is worked on");

// The second operand of four products: a row of 64 words for each column, swizzled as a `descriptor` says.
struct alignas(1024) Panel {
  char rows[COLUMNS][128];

  __device__ __forceinline__ char* unit(int column, int product, int half) {
    return &rows[column][((2 * product + half) ^ column % 8) * 16];
  }
};

// A product's second operand, counted from that of a first panel's first.
DEVICE unsigned first_operand(const Panel& panel) { return opaque(shared_address(&panel) / 16); }
DEVICE constexpr unsigned operand_offset(int product) { return product / 4 * sizeof(Panel) / 16 + product % 4 * 2; }

// What the summers need to finish a column.
struct alignas(16) Outcome { float low, total; int output; };

struct Memory {
  union {
    Panel queries[QUERY_DIM / 64];
    Outcome outcomes[COLUMNS];  // after the last round's scores
  };
  Panel weights[2];  // by the round's parity, as are the other pairs but for `query_sums`
  Stage ring[STAGES][4];
  alignas(8) float peaks[COLUMNS], decays[2][COLUMNS];
  alignas(8) float query_sums[2][COLUMNS];  // of the dims that meet keys, and values
  // The last index is the warp.
  alignas(16) int outgrown[2][4];
  alignas(16) float tops[COLUMNS][4], totals[2][COLUMNS][4], lows[2][COLUMNS][4];
  Barrier filled[STAGES], drained[STAGES], weighed[2], summed[2];
};
static_assert(sizeof(Memory) <= SHARED_BYTES, "cuda_decode.py reserves too little shared memory");

// One warp lays out the queries of 8 columns by step and plane, and sums them. A lane takes 16 dims of every panel.
DEVICE void load_queries(const Job& job, Memory& memory, int column_tile, int lane) {
  constexpr int PANELS = QUERY_DIM / 64;
  struct alignas(16) Dims { unsigned pairs[8]; };
  struct alignas(8) FourWords { unsigned pairs[2]; };
  const int column = column_tile * 8 + lane / 4;
  const Dims* query = (const Dims*)job.query(column) + lane % 4;
  Dims dims[PANELS];
  await_inputs();
#pragma unroll
  for (int panel = 0; panel < PANELS; panel++) dims[panel] = query[4 * panel];
  float sums[2][4] = {};
#pragma unroll
  for (int panel = 0; panel < PANELS; panel++) {
    const unsigned* pairs = dims[panel].pairs;
#pragma unroll
    for (int i = 0; INTEGER && i < 8; i += 4)
      mma<false>(sums[panel >= KEY_DIM / 64], {pairs[i], pairs[i + 1], pairs[i + 2], pairs[i + 3]}, {ONES, ONES});
#pragma unroll
    for (int piece = 0; piece < 4; piece++) {
      const int plane = piece % PLANES, word = lane % 4 * 16 / PLANES + piece / PLANES * 4;
      FourWords words;
#pragma unroll
      for (int i = 0; i < 2; i++) {
        const int first = (piece / PLANES * 4 + 2 * i) * PLANES + plane, second = first + PLANES;
        words.pairs[i] = __byte_perm(pairs[first / 2], pairs[second / 2], 0x5410 + first % 2 * 0x22 + second % 2 * 0x2200);
        // Odd planes of nibbles are 16 times too large. With this, all planes can add to one result.
        if (plane_unit(plane) != plane_unit(0)) words.pairs[i] = fma_pairs<false>(words.pairs[i], SIXTEENTHS, 0);
      }
      ((FourWords*)memory.queries[panel].unit(column, word / 16 * PLANES + plane, word / 8 % 2))[word / 4 % 2] = words;
    }
  }
  if (lane % 4 == 0) {
    memory.query_sums[0][column] = (sums[0][0] + sums[0][2]) * job.score_scale;
    memory.query_sums[1][column] = (sums[1][0] + sums[1][2]) * job.score_scale;
  }
  publish_writes();
}

struct Role {
  const Job& job;
  Memory& memory;
  const int warp, lane;  // within the warpgroup
  unsigned round;
  const Tiles tiles{job, 0, lane};

  __device__ __forceinline__ bool has_round() const { return 4 * round < tiles.count; }
  __device__ __forceinline__ int stage() const { return round % STAGES; }
  __device__ __forceinline__ int lap() const { return round / STAGES % 2; }
  __device__ __forceinline__ int parity() const { return round % 2; }

  __device__ __forceinline__ bool any_outgrown(int parity) const {
    const int4 votes = *(const int4*)memory.outgrown[parity];
    return votes.x | votes.y | votes.z | votes.w;
  }
};

DEVICE float over_scorers(const float (&x)[2][COLUMNS][4], int column) {
  const float4 a = *(const float4*)x[0][column], b = *(const float4*)x[1][column];
  return (a.x + a.y + a.z + a.w) + (b.x + b.y + b.z + b.w);
}

// Runs the products of STEPS steps, each batch while the next one's planes are masked and the words after that are
// loaded. The calls are `load(words, step)`, `mask(plane, words, p)` and `start(plane, step, p)`.
template <int STEPS, int BATCH, class Load, class Mask, class Start>
DEVICE void in_batches(Load load, Mask mask, Start start) {
  constexpr int LOADS = (BATCH + PLANES - 1) / PLANES, PRODUCTS = STEPS * PLANES;
  static_assert(PRODUCTS % BATCH == 0, "products come in whole batches");
  unsigned words[LOADS][4];
#pragma unroll
  for (int i = 0; i < LOADS; i++) load(words[i], i);
#pragma unroll
  for (int first = 0; first < PRODUCTS; first += BATCH) {
    const int next = first + BATCH;
    Operand planes[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; i++) mask(planes[i], words[i / PLANES], (first + i) % PLANES), pin_operand(planes[i]);
#pragma unroll
    for (int i = 0; i < LOADS && next % PLANES == 0 && next < PRODUCTS; i++) load(words[i], next / PLANES + i);
    begin_products();
#pragma unroll
    for (int i = 0; i < BATCH; i++) start(planes[i], (first + i) / PLANES, (first + i) % PLANES);
    commit_products();
    await_products<1>();
  }
  await_products<0>();
}

struct Copier : Role {
  static constexpr bool UNFOLDS = RECENT || CODE == UINT3;
  static constexpr int AHEAD = STAGES > 3 ? STAGES - 3 : 1;  // rounds between the copy and the unfolding
  int slabs;                                                 // each lane looks up the slab for one of 32 rounds

  // A round's spare tiles repeat the last one. They get no weight, but must hold no NaN.
  __device__ __forceinline__ int own_tile(int round) const { return min(4 * round + warp, tiles.count - 1); }

  __device__ __forceinline__ void copy() {
    if (round % 32 == 0) slabs = tiles.slab(own_tile(round + lane));
    if (round == 0) await_inputs();  // any tile may be this step's: a chunk can pose as many runs
    if (round == 2) await_copies<0>();  // or other blocks' first rounds would queue behind this one's later ones
    memory.drained[stage()].wait(lap() ^ 1);
    tiles.copy(memory.ring[stage()][warp], own_tile(round), __shfl_sync(ALL_LANES, slabs, round % 32));
    if (!UNFOLDS) arrive_after_copies(memory.filled[stage()]);
  }

  __device__ __forceinline__ void run() {
    for (; 4 * round < tiles.count + (UNFOLDS ? 4 * (AHEAD - 1) : 0); round++) {
      if (has_round()) copy();
      else commit_copies();
      if (const int landed = round + 1 - AHEAD; UNFOLDS && landed >= 0) {
        await_copies<AHEAD - 1>();
        tiles.unfold(memory.ring[landed % STAGES][warp], own_tile(landed));
        memory.filled[landed % STAGES].arrive_if(true);
      }
    }
    await_copies<0>();
  }
};

struct Scorer : Role {
  Softmax softmax;

  __device__ __forceinline__ void score(Result& scores, const Stage& tile) {
    constexpr int KEY_STEPS = Keys::STEPS, STEPS = KEY_STEPS + (COMPACT ? Values::STEPS : 0);
    Result dots[2] = {};  // with the keys, and with the values
    pin_sums(dots[0]);
    if (COMPACT) pin_sums(dots[1]);
    const unsigned queries = first_operand(memory.queries[0]);
    in_batches<STEPS, PLANES == 1 ? 2 : 4>(
        [&](unsigned (&words)[4], int step) {
          load_matrices<false>(words, step < KEY_STEPS ? tiles.keys.fragment(tile.keys, step, lane)
                                                       : tiles.values.fragment(tile.values, step - KEY_STEPS, lane));
        },
        [](Operand& plane, const unsigned (&words)[4], int p) { scored_operand(plane, words, p); },
        [&](const Operand& plane, int step, int p) {
          product_by_tokens<BFLOAT, false>(dots[step >= KEY_STEPS], plane, queries + operand_offset(step * PLANES + p));
        });
#pragma unroll
    for (int side = 0; side < 1 + COMPACT; side++) {
      pin_sums(dots[side]);
      ByColumn query_sums;
#pragma unroll
      for (int own = 0; own < OWN_COLUMNS; own++) query_sums[own] = memory.query_sums[side][column_of(own, lane)];
      add_scores(scores, dots[side], query_sums, tile.scales[side], job.score_scale, lane);
    }
  }

  // The other warpgroup has the round before this one, and may have raised the peaks.
  __device__ __forceinline__ void follow_last_round() {
    if (round == 0) return;
    memory.weighed[parity() ^ 1].wait((round - 1) / 2 % 2);
    if (!any_outgrown(parity() ^ 1)) return;
#pragma unroll
    for (int own = 0; own < OWN_COLUMNS; own++) softmax.decay(own, memory.decays[parity() ^ 1][column_of(own, lane)]);
  }

  __device__ __forceinline__ void raise_shared_peaks(const Result& scores) {
    softmax.find_peaks(scores);
#pragma unroll
    for (int own = 0; own < OWN_COLUMNS && lane < 4; own++) memory.tops[column_of(own, lane)][warp] = softmax.tops[own];
    sync_threads(FIRST_SCORERS_BARRIER + parity(), 128);
#pragma unroll
    for (int own = 0; own < OWN_COLUMNS; own++) {
      const int column = column_of(own, lane);
      const float4 tops = *(const float4*)memory.tops[column];
      softmax.tops[own] = fmaxf(fmaxf(tops.x, tops.y), fmaxf(tops.z, tops.w));
      const float decay = softmax.raise(own);
      if (warp == 0) memory.peaks[column] = softmax.peaks[own], memory.decays[parity()][column] = decay;
    }
  }

  __device__ __forceinline__ void hand_on_weights(const Result& scores) {
    Weights weights;
    follow_last_round();
    // Between rounds the peaks stay in shared memory, for the other warpgroup and to spare registers.
#pragma unroll
    for (int own = 0; own < OWN_COLUMNS; own++) softmax.peaks[own] = memory.peaks[column_of(own, lane)];
    memory.summed[parity()].wait(round / 2 % 2 ^ 1);
    memory.outgrown[parity()][warp] = __any_sync(ALL_LANES, softmax.weigh(weights, scores));
    sync_threads(FIRST_SCORERS_BARRIER + parity(), 128);
    if (any_outgrown(parity())) {
      raise_shared_peaks(scores);
      softmax.weigh(weights, scores);
    }
#pragma unroll
    for (int i = 0; i < COLUMN_TILES; i++)
      store_transposed(memory.weights[parity()].unit(i * 8 + lane % 8, warp, lane / 8 % 2), weights[i]);
    publish_writes();
    __syncwarp();
    memory.weighed[parity()].arrive_if(lane == 0);
    softmax.count();
  }

  __device__ __forceinline__ void run() {
    for (; has_round(); round += 2) {
      memory.filled[stage()].wait(lap());
      const Stage& tile = memory.ring[stage()][warp];
      Result scores = {};
      score(scores, tile);
      softmax.mask(scores, tiles, tile, 4 * round + warp);
      hand_on_weights(scores);
    }
    if (4 * (round - 1) < tiles.count) follow_last_round();
  }

  __device__ __forceinline__ void finish() {
    softmax.finish();
#pragma unroll
    for (int own = 0; own < OWN_COLUMNS && lane < 4; own++) {
      memory.totals[parity()][column_of(own, lane)][warp] = softmax.totals[own];
      memory.lows[parity()][column_of(own, lane)][warp] = softmax.lows[own];
    }
    sync_threads(ALL_SCORERS_BARRIER, 2 * 128);
    if (const int column = (parity() * 4 + warp) * 32 + lane; column < job.columns()) {
      Outcome& outcome = memory.outcomes[column];
      outcome = {over_scorers(memory.lows, column), over_scorers(memory.totals, column), job.output(column)};
      job.log_sums[outcome.output] = memory.peaks[column] + fast_log2(outcome.total);
    }
    arrive_threads(WORKERS_BARRIER, 3 * 128);
  }
};

struct Summer : Role {
  Sums sums;

  __device__ __forceinline__ void pin() {
#pragma unroll
    for (int i = 0; i < Sums::STEPS * PLANES; i++) pin_sums(sums.parts[i / PLANES][i % PLANES]);
  }

  __device__ __forceinline__ void add_round() {
    constexpr int STEPS = Sums::STEPS;  // of each tile
    const unsigned weights = first_operand(memory.weights[parity()]);
    pin();
    in_batches<4 * STEPS, 4>(
        [&](unsigned (&words)[4], int step) {
          const char* tile = memory.ring[stage()][step / STEPS].values;
          load_matrices<true>(words, tiles.values.fragment(tile, warp * STEPS + step % STEPS, lane));
        },
        [](Operand& plane, const unsigned (&words)[4], int p) { summed_operand(plane, words, p); },
        [&](const Operand& plane, int step, int p) {
          product_by_tokens<BFLOAT, false>(sums.parts[step % STEPS][p], plane, weights + operand_offset(step / STEPS));
        });
    pin();
  }

  __device__ __forceinline__ void run() {
    for (; has_round(); round++) {
      memory.weighed[parity()].wait(round / 2 % 2);
      if (round > 0 && any_outgrown(parity())) {
#pragma unroll
        for (int own = 0; own < OWN_COLUMNS; own++) sums.decay(own, memory.decays[parity()][column_of(own, lane)]);
      }
      add_round();
      memory.drained[stage()].arrive_if(lane == 0);
      memory.summed[parity()].arrive_if(lane == 0);
    }
  }

  __device__ __forceinline__ void finish() {
    Means<PLANES>* means = job.means + warp * (WARP_DIMS / PLANES);
    sync_threads(WORKERS_BARRIER, 3 * 128);
#pragma unroll
    for (int own = 0; own < OWN_COLUMNS; own++) {
      const int column = column_of(own, lane);
      if (column >= job.columns()) continue;
      const Outcome outcome = memory.outcomes[column];
      sums.write(means + size_t(outcome.output) * (VALUE_DIM / PLANES), own, outcome.low, outcome.total, lane);
    }
  }
};

DEVICE void attend(const Job& job) {
  Memory& memory = *(Memory*)shared_memory;
  const int lane = threadIdx.x % 32;
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);  // tells the compiler that all lanes agree
  if (threadIdx.x < STAGES) {
    memory.filled[threadIdx.x].expect_threads(128);
    memory.drained[threadIdx.x].expect_threads(4);  // one of each warp, as below
  }
  if (threadIdx.x < 2) {
    memory.weighed[threadIdx.x].expect_threads(4);
    memory.summed[threadIdx.x].expect_threads(4);
  }
  if (threadIdx.x < COLUMNS) memory.peaks[threadIdx.x] = NO_PEAK;
  __syncthreads();
  const auto role = [&](unsigned first_round) { return Role{job, memory, warp % 4, lane, first_round}; };
  if (warp >= 4) {
    if (warp - 4 < COLUMN_TILES) load_queries(job, memory, warp - 4, lane);
    sync_threads(WORKERS_BARRIER, 3 * 128);
  }
  if (warp / 4 == 0) {
    shrink_registers<24>();
    Copier{role(0)}.run();
  } else if (warp / 4 < 3) {
    Scorer scorer{role(warp / 4 - 1)};
    scorer.run();
    scorer.finish();
  } else {
    grow_registers<232>();
    Summer summer{role(0)};
    summer.run();
    summer.finish();
  }
}

// Attends for 40 columns at once, on Hopper: a token and its drafts, for all the heads that share a KV head.
//
// With warp.cu, every 8 columns would fetch and mask the same codes again. Here a plane is masked once, for a
// warpgroup product whose second operand has all the columns, in shared memory. Tiles come in *rounds* of four:
//
//     copiers    | round 3, 4 ...   each warp one tile
//     scorers    | round 2          each warp one tile: its scores, and its weights under peaks that all four share
//     summers    | round 1          each warp a quarter of the dims, for all four tiles

constexpr int COLUMNS = 8 * COLUMN_TILES, ROUND = 4 * TILE;
constexpr int BATCH = 4;  // products that are started together, while the next ones' planes are masked
constexpr int SCORERS_BARRIER = 1, FINISH_BARRIER = 2;

static_assert(THREADS == 3 * 128, "each role is a warpgroup");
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

union alignas(128) Tile {
  Stage<CODE> main;
  Stage<PRECISE_CODE> precise;

  template <Code C> __device__ __forceinline__ Stage<C>& as() { return *(Stage<C>*)this; }
};

struct Memory {
  Panel queries[QUERY_DIM / 64];
  Panel weights[2];  // by the round's parity, as are `decays` and `outgrown`
  Tile ring[STAGES][4];
  float decays[2][COLUMNS];
  // The last index is the scorer.
  alignas(16) int outgrown[2][4];
  alignas(16) float tops[COLUMNS][4], totals[COLUMNS][4], lows[COLUMNS][4];
  Barrier filled[STAGES], drained[STAGES], weighed[2], summed[2];
};
static_assert(sizeof(Memory) <= SHARED_BYTES, "cuda_decode.py reserves too little shared memory");

struct Role {
  const Job& job;
  Memory& memory;
  const int warp, lane;  // within the warpgroup
  unsigned round;        // counts on through both passes

  __device__ __forceinline__ int stage() const { return round % STAGES; }
  __device__ __forceinline__ int lap() const { return round / STAGES % 2; }
  __device__ __forceinline__ int parity() const { return round % 2; }

  __device__ __forceinline__ bool any_outgrown() const {
    const int4 votes = *(const int4*)memory.outgrown[parity()];
    return votes.x | votes.y | votes.z | votes.w;
  }
};

DEVICE float sum_of_four(const float (&x)[4]) { return x[0] + x[1] + x[2] + x[3]; }

// Runs PRODUCTS products. `prepare(planes, first)` masks a batch's planes, and `start(plane, index)` starts one product.
template <int PRODUCTS, class Prepare, class Start> DEVICE void in_batches(Prepare prepare, Start start) {
#pragma unroll
  for (int first = 0; first < PRODUCTS; first += BATCH) {
    Operand planes[BATCH];
    prepare(planes, first);
#pragma unroll
    for (int i = 0; i < BATCH; i++) pin_operand(planes[i]);
    begin_products();
#pragma unroll
    for (int i = 0; i < BATCH; i++) start(planes[i], first + i);
    commit_products();
    await_products<1>();
  }
  await_products<0>();
}

struct Copier : Role {
  template <Code C> __device__ __forceinline__ void run() {
    const Pass<C> pass(job, lane);
    // A round's spare tiles repeat the last one. They get no weight, but must hold no NaN.
    const auto own_tile = [&](int first) { return min(first + warp * TILE, (pass.end - 1) & -TILE); };
    if (pass.begin >= pass.end) return;
    int slab = pass.slab(own_tile(pass.begin));
    await_inputs();
    for (int first = pass.begin; first < pass.end; first += ROUND, round++) {
      memory.drained[stage()].wait(lap() ^ 1);
      pass.copy(memory.ring[stage()][warp].template as<C>(), own_tile(first), slab, job, 0, lane);
      arrive_after_copies(memory.filled[stage()]);
      slab = pass.slab(own_tile(first + ROUND));
    }
  }
};

struct Scorer : Role {
  Softmax softmax;

  // Lays the queries out by step and plane, the keys' dims and then the values'.
  template <Code C> __device__ __forceinline__ void load_queries() {
    constexpr int P = PLANES<C>, UNITS = QUERY_DIM / P / 8;
    struct alignas(16) Words { unsigned short dims[8][P]; };
    sync_threads(SCORERS_BARRIER, 128);
#pragma unroll
    for (int first = 0; first < COLUMNS * UNITS; first += 128) {
      const int index = min(first + warp * 32 + lane, COLUMNS * UNITS - 1), column = index / UNITS, unit = index % UNITS;
      const Words words = ((const Words*)job.query(column))[unit];
#pragma unroll
      for (int p = 0; p < P; p++) {
        const auto pair = [&](int word) { return words.dims[word][p] | unsigned(words.dims[word + 1][p]) << 16; };
        const int product = unit / 2 * P + p;
        *(uint4*)memory.queries[product / 4].unit(column, product % 4, unit % 2) = {pair(0), pair(2), pair(4), pair(6)};
      }
    }
    publish_writes();
    sync_threads(SCORERS_BARRIER, 128);
  }

  // One side's products, for the queries' dims from FIRST_DIM.
  template <int FIRST_DIM, int DIM, int CHAINS, class Prepare>
  __device__ __forceinline__ void multiply(Result (&dots)[CHAINS], Prepare prepare) {
#pragma unroll
    for (int chain = 0; chain < CHAINS; chain++) pin_sums(dots[chain]);
    const unsigned queries = first_operand(memory.queries[FIRST_DIM / 64]);
    in_batches<DIM / 16>(prepare, [&](const Operand& plane, int product) {
      product_by_tokens<BFLOAT, false>(dots[product % CHAINS], plane, queries + operand_offset(product));
    });
#pragma unroll
    for (int chain = 0; chain < CHAINS; chain++) pin_sums(dots[chain]);
  }

  template <int FIRST_DIM, int DIM> __device__ __forceinline__ void sum_dims(ByColumn& sums) {
    Result totals[1] = {};
    multiply<FIRST_DIM, DIM>(totals, [](Operand (&planes)[BATCH], int) {
#pragma unroll
      for (int i = 0; i < 4 * BATCH; i++) planes[i / 4][i % 4] = ONES;
    });
#pragma unroll
    for (int own = 0; own < OWN_COLUMNS; own++) sums[own] = totals[0][element_of(own, 0)];
  }

  template <int FIRST_DIM, Code C, int DIM>
  __device__ __forceinline__ void score(Result& scores, const Side<C, DIM>& side, const char* tile,
                                        const unsigned* scale_bits, const ByColumn& query_sums) {
    constexpr int P = PLANES<C>;
    Result dots[P == 4 ? 2 : 1] = {};  // planes of different units need chains of their own
    multiply<FIRST_DIM, DIM>(dots, [&](Operand (&planes)[BATCH], int first) {
      unsigned words[BATCH / P][4];
#pragma unroll
      for (int i = 0; i < BATCH / P; i++) load_matrices<false>(words[i], side.fragment(tile, first / P + i, lane));
#pragma unroll
      for (int i = 0; i < BATCH; i++) scored_operand<C>(planes[i], words[i / P], i % P);
    });
    add_scores<C>(scores, dots, query_sums, scale_bits, lane);
  }

  __device__ __forceinline__ void raise_shared_peaks() {
    softmax.find_peaks();
#pragma unroll
    for (int own = 0; own < OWN_COLUMNS && lane < 4; own++) memory.tops[column_of(own, lane)][warp] = softmax.tops[own];
    sync_threads(SCORERS_BARRIER, 128);
#pragma unroll
    for (int own = 0; own < OWN_COLUMNS; own++) {
      const float4 tops = *(const float4*)memory.tops[column_of(own, lane)];
      softmax.tops[own] = fmaxf(fmaxf(tops.x, tops.y), fmaxf(tops.z, tops.w));
      const float decay = softmax.raise(own);
      if (warp == 0 && lane < 4) memory.decays[parity()][column_of(own, lane)] = decay;
    }
  }

  __device__ __forceinline__ void hand_on_weights(const Result& scores, bool outgrown) {
    memory.summed[parity()].wait(round / 2 % 2 ^ 1);
    memory.outgrown[parity()][warp] = __any_sync(ALL_LANES, outgrown);
    sync_threads(SCORERS_BARRIER, 128);
    if (any_outgrown()) raise_shared_peaks();
    unsigned weights[COLUMN_TILES][2];
    softmax.weigh(weights, scores);
#pragma unroll
    for (int i = 0; i < 2 * COLUMN_TILES; i++)
      ((unsigned*)memory.weights[parity()].unit(i / 2 * 8 + lane / 4, warp, i % 2))[lane % 4] = weights[i / 2][i % 2];
    publish_writes();
    __syncwarp();
    memory.weighed[parity()].arrive_if(lane == 0);
  }

  template <Code C> __device__ __forceinline__ void run() {
    const Pass<C> pass(job, lane);
    if (pass.begin >= pass.end) return;
    load_queries<C>();
    ByColumn key_sums, value_sums;
    if (INTEGER) sum_dims<0, KEY_DIM>(key_sums);
    if (INTEGER && COMPACT) sum_dims<KEY_DIM, VALUE_DIM>(value_sums);
    for (int first = pass.begin; first < pass.end; first += ROUND, round++) {
      memory.filled[stage()].wait(lap());
      Stage<C>& tile = memory.ring[stage()][warp].template as<C>();
      pass.unfold(tile, lane);
      Result scores = {};
      score<0>(scores, pass.keys, tile.keys, tile.scales[0], key_sums);
      if (COMPACT) score<KEY_DIM>(scores, pass.values, tile.values, tile.scales[1], value_sums);
      hand_on_weights(scores, softmax.mask(scores, job, pass, tile, first + warp * TILE, lane));
    }
  }

  __device__ __forceinline__ void finish() {
    softmax.finish();
#pragma unroll
    for (int own = 0; own < OWN_COLUMNS && lane < 4; own++) {
      memory.totals[column_of(own, lane)][warp] = softmax.totals[own];
      memory.lows[column_of(own, lane)][warp] = softmax.lows[own];
    }
    sync_threads(FINISH_BARRIER, 2 * 128);
#pragma unroll
    for (int own = 0; own < OWN_COLUMNS && warp == 0 && lane < 4; own++) {
      const int column = column_of(own, lane);
      const float log_sum = softmax.peaks[own] + fast_log2(sum_of_four(memory.totals[column]));
      if (column < job.columns()) job.log_sums[job.output(column)] = log_sum;
    }
  }
};

struct Summer : Role {
  template <Code C> __device__ __forceinline__ void add_round(Sums<C>& sums, const Pass<C>& pass) {
    constexpr int P = PLANES<C>, STEPS = Sums<C>::STEPS, PER_TILE = STEPS * P;
#pragma unroll
    for (int i = 0; i < PER_TILE; i++) pin_sums(sums.parts[i / P][i % P]);
    const auto prepare = [&](Operand (&planes)[BATCH], int first) {
      const char* tile = memory.ring[stage()][first / PER_TILE].template as<C>().values;
      unsigned words[BATCH / P][4];
#pragma unroll
      for (int i = 0; i < BATCH / P; i++)
        load_matrices<true>(words[i], pass.values.fragment(tile, warp * STEPS + first % PER_TILE / P + i, lane));
#pragma unroll
      for (int i = 0; i < BATCH; i++) summed_operand<C>(planes[i], words[i / P], i % P);
    };
    const unsigned weights = first_operand(memory.weights[parity()]);
    in_batches<4 * PER_TILE>(prepare, [&](const Operand& plane, int product) {
      Result& part = sums.parts[product / P % STEPS][product % P];
      product_by_tokens<BFLOAT, false>(part, plane, weights + operand_offset(product / PER_TILE));
    });
#pragma unroll
    for (int i = 0; i < PER_TILE; i++) pin_sums(sums.parts[i / P][i % P]);
  }

  template <Code C> __device__ __forceinline__ void run(Sums<C>& sums) {
    const Pass<C> pass(job, lane);
    for (int first = pass.begin; first < pass.end; first += ROUND, round++) {
      memory.weighed[parity()].wait(round / 2 % 2);
      if (any_outgrown()) {
#pragma unroll
        for (int own = 0; own < OWN_COLUMNS; own++) sums.decay(own, memory.decays[parity()][column_of(own, lane)]);
      }
      add_round(sums, pass);
      memory.drained[stage()].arrive_if(lane == 0);
      memory.summed[parity()].arrive_if(lane == 0);
    }
  }

  __device__ __forceinline__ void finish(const Sums<CODE>& sums) {
    sync_threads(FINISH_BARRIER, 2 * 128);
#pragma unroll
    for (int own = 0; own < OWN_COLUMNS; own++) {
      const int column = column_of(own, lane);
      if (column >= job.columns()) continue;
      float* means = job.means + job.output(column) * VALUE_DIM + warp * WARP_DIMS;
      sums.write(means, own, sum_of_four(memory.lows[column]), 1 / sum_of_four(memory.totals[column]), lane);
    }
  }
};

DEVICE void attend(const Job& job) {
  Memory& memory = *(Memory*)shared_memory;
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);  // tells the compiler that all lanes agree
  if (threadIdx.x < STAGES) {
    memory.filled[threadIdx.x].expect_threads(128);
    memory.drained[threadIdx.x].expect_threads(4);  // one of each warp, as below
  }
  if (threadIdx.x < 2) {
    memory.weighed[threadIdx.x].expect_threads(4);
    memory.summed[threadIdx.x].expect_threads(4);
  }
  __syncthreads();
  const Role role{job, memory, warp % 4, int(threadIdx.x % 32), 0};
  if (warp / 4 == 0) {
    shrink_registers<48>();
    Copier copier{role};
    if (RECENT) copier.run<PRECISE_CODE>();
    copier.run<CODE>();
    await_copies<0>();
  } else if (warp / 4 == 1) {
    grow_registers<224>();
    Scorer scorer{role};
    await_inputs();
    if (RECENT) scorer.run<PRECISE_CODE>();
    scorer.run<CODE>();
    scorer.finish();
  } else {
    grow_registers<232>();
    Summer summer{role};
    Sums<CODE> sums;
    await_inputs();
    if (RECENT) {
      Sums<PRECISE_CODE> precise_sums;
      summer.run(precise_sums);
      sums.resume(precise_sums, role.lane);
    }
    summer.run(sums);
    summer.finish(sums);
  }
}

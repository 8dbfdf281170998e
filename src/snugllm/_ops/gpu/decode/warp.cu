// Attends for 8 columns, with warps that run on their own: what triton_decode.py computes, at the speed of memory.
//
// Each warp streams tiles through its own ring of shared memory, and takes all three steps of products.cu. A head too
// wide for one warp's registers is divided between a team of two, which add up their scores. A block's teams take the
// split's tiles in turn, and meet only when it ends.

constexpr int WARPS = THREADS / 32, TEAMS = WARPS / TEAM;

static_assert(COLUMN_TILES == 1, "a warp holds both the queries and the sums");
static_assert(WARP_DIMS * TEAM == VALUE_DIM, "a warp sums the dims that it scores");
static_assert(TEAM == 1 || TEAM == 2, "a warp trades scores with one other");
static_assert(TEAMS < 16, "each team has a named barrier, beside the block's");
static_assert(WARP_DIMS % 4 == 0, "the teams are merged four dims at a time");

struct alignas(128) WarpMemory {
  union {
    Stage<CODE> ring[STAGES];
    Stage<PRECISE_CODE> precise_ring[1];  // a team seldom gets a second tile of these
    float means[8][WARP_DIMS + 4];        // the padding keeps the columns in different banks
  };
  float4 scores[TEAM > 1 ? 2 : 1][32];  // by the tile's parity, so that one barrier a tile is enough
  float peaks[8], totals[8];
};
static_assert(sizeof(WarpMemory) * WARPS <= SHARED_BYTES, "cuda_decode.py reserves too little shared memory");

// The queries' dims that meet a warp's share of one side, held as the second operand of every step and plane.
template <Code C, int DIM> struct Query {
  using S = Side<C, DIM>;
  static constexpr int P = PLANES<C>;
  unsigned parts[S::STEPS][P][2];
  ByColumn sums;

  __device__ __forceinline__ void load(const unsigned short* query, int lane) {
    struct alignas(4 * P) TwoWords { unsigned short dims[2][P]; };
#pragma unroll
    for (int unit = 0; unit < 2 * S::STEPS; unit++) {
      const TwoWords words = unit < S::UNITS ? *(const TwoWords*)(query + (unit * 8 + lane % 4 * 2) * P) : TwoWords{};
#pragma unroll
      for (int p = 0; p < P; p++) parts[unit / 2][p][unit % 2] = words.dims[0][p] | words.dims[1][p] << 16;
    }
  }

  __device__ __forceinline__ void sum_dims() {
    Result totals[2] = {};
#pragma unroll
    for (int i = 0; INTEGER && i < S::STEPS * P; i++)
      mma<false>(totals[i % 2], {ONES, ONES, ONES, ONES}, parts[i / P][i % P]);
    sums[0] = totals[0][0] + totals[1][0];
    sums[1] = totals[0][1] + totals[1][1];
  }

  __device__ __forceinline__ void score(Result& scores, const S& side, const char* tile, const unsigned* scale_bits,
                                        int lane) const {
    Result dots[2] = {};  // two chains, whose products overlap
#pragma unroll
    for (int step = 0; step < S::STEPS; step++) {
      unsigned words[4];
      load_matrices<false>(words, side.fragment(tile, step, lane));
#pragma unroll
      for (int p = 0; p < P; p++) {
        Operand plane;
        scored_operand<C>(plane, words, p);
        mma<BFLOAT>(dots[(step * P + p) % 2], plane, parts[step][p]);
      }
    }
    add_scores<C>(scores, dots, sums, scale_bits, lane);
  }
};

struct Warp {
  const Job& job;
  WarpMemory* const memory;  // of all the block's warps
  const int warp, lane;
  Softmax softmax;
  int parity;

  __device__ __forceinline__ void add_team_scores(Result& scores) {
    parity ^= 1;
    memory[warp].scores[parity][lane] = {scores[0], scores[1], scores[2], scores[3]};
    sync_threads(1 + warp / TEAM, TEAM * 32);
    const float4 other = memory[warp ^ 1].scores[parity][lane];
    scores[0] += other.x, scores[1] += other.y, scores[2] += other.z, scores[3] += other.w;
  }

  template <Code C>
  __device__ __forceinline__ void add_tile(Sums<C>& sums, Result& scores, const Pass<C>& pass, const Stage<C>& stage,
                                           int at) {
    if (__any_sync(ALL_LANES, softmax.mask(scores, job, pass, stage, at, lane))) {
      softmax.find_peaks();
#pragma unroll
      for (int own = 0; own < 2; own++) sums.decay(own, softmax.raise(own));
    }
    unsigned weights[1][2];
    softmax.weigh(weights, scores);
#pragma unroll
    for (int step = 0; step < Sums<C>::STEPS; step++) {
      unsigned words[4];
      load_matrices<true>(words, pass.values.fragment(stage.values, step, lane));
#pragma unroll
      for (int p = 0; p < PLANES<C>; p++) {
        Operand plane;
        summed_operand<C>(plane, words, p);
        mma<BFLOAT>(sums.parts[step][p], plane, weights[0]);
      }
    }
  }

  // Attends to every TEAMS-th tile from `first`. Copies run DEPTH - 1 tiles ahead, and the table is read one more ahead.
  template <Code C, int DEPTH>
  __device__ __forceinline__ void stream(Sums<C>& sums, const Pass<C>& pass, Stage<C> (&ring)[DEPTH], int first) {
    constexpr int STRIDE = TEAMS * TILE;
    const int member = warp % TEAM;
    const unsigned short* query = job.query(lane / 4);
    int slabs[DEPTH];
#pragma unroll
    for (int stage = 0; stage < DEPTH; stage++) slabs[stage] = pass.slab(first + stage * STRIDE);
    await_inputs();
#pragma unroll
    for (int stage = 0; stage < DEPTH - 1; stage++)
      pass.copy(ring[stage], first + stage * STRIDE, slabs[stage], job, member, lane);
    if (DEPTH == 1) pass.copy(ring[0], first, slabs[0], job, member, lane);  // under the queries' latency
    int next_slab = slabs[DEPTH - 1];
    Query<C, KEY_DIM> key_query;
    Query<C, VALUE_DIM> value_query;
    key_query.load(query + member * Keys<C>::DIMS, lane);
    if (COMPACT) value_query.load(query + KEY_DIM + member * Values<C>::DIMS, lane);
    key_query.sum_dims();
    if (COMPACT) value_query.sum_dims();

    for (int at = first, current = 0; at < pass.end; at += STRIDE, current = current + 1 < DEPTH ? current + 1 : 0) {
      const int ahead = at + (DEPTH - 1) * STRIDE;
      if (DEPTH > 1 || at > first)
        pass.copy(ring[current ? current - 1 : DEPTH - 1], ahead, next_slab, job, member, lane);
      next_slab = pass.slab(ahead + STRIDE);
      await_copies<DEPTH - 1>();
      pass.unfold(ring[current], lane);

      const Stage<C>& stage = ring[current];
      Result scores = {};
      key_query.score(scores, pass.keys, stage.keys, stage.scales[0], lane);
      if (COMPACT) value_query.score(scores, pass.values, stage.values, stage.scales[1], lane);
      if (TEAM > 1) add_team_scores(scores);
      add_tile(sums, scores, pass, stage, at);
      __syncwarp();
    }
  }

  // Leaves this warp's sums in its ring, weighted by its share of the whole block's softmax.
  __device__ __forceinline__ void share_out(const Sums<CODE>& sums) {
    softmax.finish();
#pragma unroll
    for (int own = 0; own < 2 && lane < 4; own++) {
      memory[warp].peaks[2 * lane + own] = softmax.peaks[own];
      memory[warp].totals[2 * lane + own] = softmax.totals[own];
    }
    __syncthreads();
#pragma unroll
    for (int own = 0; own < 2; own++) {
      const int column = column_of(own, lane);
      if (column >= job.columns()) continue;
      float peak = NO_PEAK, total = 0;
      for (int other = 0; other < WARPS; other += TEAM) peak = fmaxf(peak, memory[other].peaks[column]);
      for (int other = 0; other < WARPS; other += TEAM)
        total += memory[other].totals[column] * fast_exp2(memory[other].peaks[column] - peak);
      if (threadIdx.x < 4) job.log_sums[job.output(column)] = peak + fast_log2(total);
      const float share = fast_exp2(softmax.peaks[own] - peak) / total;
      sums.write(memory[warp].means[column], own, softmax.lows[own], share, lane);
    }
  }
};

DEVICE void add_up_teams(const Job& job, const WarpMemory* memory) {
  for (int at = threadIdx.x * 4; at < job.columns() * VALUE_DIM; at += THREADS * 4) {
    const int column = at / VALUE_DIM, dim = at % VALUE_DIM;
    float4 mean = {};
    for (int warp = dim / WARP_DIMS; warp < WARPS; warp += TEAM) {
      const float4 part = *(const float4*)&memory[warp].means[column][dim % WARP_DIMS];
      mean.x += part.x, mean.y += part.y, mean.z += part.z, mean.w += part.w;
    }
    *(float4*)(job.means + job.output(column) * VALUE_DIM + dim) = mean;
  }
}

DEVICE void attend(const Job& job) {
  const int lane = threadIdx.x % 32;
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);  // tells the compiler that all lanes agree
  const int team = warp / TEAM;
  WarpMemory* memory = (WarpMemory*)shared_memory;
  Warp self{job, memory, warp, lane, {}, 0};
  Sums<CODE> sums;
  if (RECENT) {
    const Pass<PRECISE_CODE> pass(job, lane);
    const int first = pass.begin + (TEAMS - 1 - team) * TILE;  // the last teams have the fewest other tiles
    if (first < pass.end) {
      Sums<PRECISE_CODE> precise_sums;
      self.stream(precise_sums, pass, memory[warp].precise_ring, first);
      sums.resume(precise_sums, lane);
    }
  }
  const Pass<CODE> pass(job, lane);
  const int first = pass.begin + team * TILE;
  if (first < pass.end) self.stream(sums, pass, memory[warp].ring, first);
  await_inputs();  // a warp with no tile has not waited yet
  self.share_out(sums);
  __syncthreads();
  add_up_teams(job, memory);
}

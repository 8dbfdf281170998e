// Attends for 8 columns, with warps that run on their own: what triton_decode.py computes, at the speed of memory.
//
// Each warp streams tiles through its own ring of shared memory, and takes all three steps of products.cu. A head too
// wide for one warp's registers is divided between a team of two, which add up their scores. A block's teams take the
// split's tiles in turn, and meet only when it ends.

constexpr int WARPS = THREADS / 32, TEAMS = WARPS / TEAM;

static_assert(COLUMN_TILES == 1, "a warp holds both the queries and the sums");
static_assert(TEAM == 1 || TEAM == 2, "a warp trades scores with one other");
static_assert(TEAMS < 16, "each team has a named barrier, beside the block's");
static_assert(WARP_DIMS % 4 == 0, "the teams are merged four dims at a time");

struct alignas(128) WarpMemory {
  union {
    Stage<CODE> ring[STAGES];
    Stage<PRECISE_CODE> precise_ring[1];  // a team seldom gets a second tile of these
    ByDim means;
  };
  float4 scores[TEAM > 1 ? 2 : 1][32];  // by the tile's parity, so that one barrier a tile is enough
  float peaks[8], totals[8];
};
static_assert(sizeof(WarpMemory) * WARPS <= SHARED_BYTES, "cuda_decode.py reserves too little shared memory");

struct Warp {
  const Job& job;
  WarpMemory* const memory;  // of all the block's warps
  const int warp, lane;
  Softmax<1> softmax;
  int parity;

  __device__ __forceinline__ void add_team_scores(float (&scores)[4]) {
    parity ^= 1;
    memory[warp].scores[parity][lane] = {scores[0], scores[1], scores[2], scores[3]};
    sync_threads(1 + warp / TEAM, TEAM * 32);
    const float4 other = memory[warp ^ 1].scores[parity][lane];
    scores[0] += other.x, scores[1] += other.y, scores[2] += other.z, scores[3] += other.w;
  }

  // Attends to every TEAMS-th tile from `first`. Copies run DEPTH - 1 tiles ahead, and the table is read one more ahead.
  template <Code C, int DEPTH>
  __device__ __forceinline__ void stream(Sums<C, 1>& sums, const Pass<C>& pass, Stage<C> (&ring)[DEPTH], int first) {
    constexpr int STRIDE = TEAMS * TILE;
    const int member = warp % TEAM;
    int slabs[DEPTH];
#pragma unroll
    for (int stage = 0; stage < DEPTH; stage++) slabs[stage] = pass.slab(first + stage * STRIDE);
    await_inputs();
#pragma unroll
    for (int stage = 0; stage < DEPTH - 1; stage++) pass.copy(ring[stage], first + stage * STRIDE, slabs[stage], job, member, lane);
    if (DEPTH == 1) pass.copy(ring[0], first, slabs[0], job, member, lane);  // under the queries' latency
    int next_slab = slabs[DEPTH - 1];
    const Scorer<C, 1> scorer(job, member, lane);

    for (int at = first, current = 0; at < pass.end; at += STRIDE, current = current + 1 < DEPTH ? current + 1 : 0) {
      const int ahead = at + (DEPTH - 1) * STRIDE;
      if (DEPTH > 1 || at > first) pass.copy(ring[current ? current - 1 : DEPTH - 1], ahead, next_slab, job, member, lane);
      next_slab = pass.slab(ahead + STRIDE);
      await_copies<DEPTH - 1>();
      __syncwarp();

      float scores[1][4] = {};
      unsigned weights[1][2];
      scorer.score(scores, pass, ring[current], lane);
      if (TEAM > 1) add_team_scores(scores[0]);
      softmax.weigh(weights, scores, job, pass, ring[current], at, lane, [&](int n, int h, float by) { sums.decay(n, h, by); });
      sums.add(weights, pass, ring[current], lane);
      __syncwarp();
    }
  }

  // Leaves this warp's sums in its ring, weighted by its share of the whole block's softmax.
  __device__ __forceinline__ void share_out(const Sums<CODE, 1>& sums) {
    softmax.finish();
#pragma unroll
    for (int h = 0; h < 2 && lane < 4; h++) {
      memory[warp].peaks[2 * lane + h] = softmax.peaks[0][h];
      memory[warp].totals[2 * lane + h] = softmax.totals[0][h];
    }
    __syncthreads();
#pragma unroll
    for (int h = 0; h < 2; h++) {
      const int column = lane % 4 * 2 + h;
      if (column >= job.columns()) continue;
      float peak = NO_PEAK, total = 0;
      for (int other = 0; other < WARPS; other += TEAM) peak = fmaxf(peak, memory[other].peaks[column]);
      for (int other = 0; other < WARPS; other += TEAM)
        total += memory[other].totals[column] * fast_exp2(memory[other].peaks[column] - peak);
      if (threadIdx.x < 4) job.log_sums[job.output(column)] = peak + fast_log2(total);
      const float share = fast_exp2(softmax.peaks[0][h] - peak) / total;
      sums.write(memory[warp].means[column], 0, h, softmax.lows[0][h], share, lane);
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
  Warp self{job, memory, warp, lane, {job, 0, lane}, 0};
  Sums<CODE, 1> sums;
  if (RECENT) {
    const Pass<PRECISE_CODE> pass(job, lane);
    const int first = pass.begin + (TEAMS - 1 - team) * TILE;  // the last teams have the fewest other tiles
    if (first < pass.end) {
      Sums<PRECISE_CODE, 1> precise_sums;
      self.stream(precise_sums, pass, memory[warp].precise_ring, first);
      sums.resume(precise_sums, memory[warp].means, lane);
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

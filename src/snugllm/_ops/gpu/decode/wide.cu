// Attends for many columns at once: a token and its drafts, for all the heads that share a KV head.
//
// With warp.cu, every 8 columns would fetch and mask the same codes again. Here the block is one team that does so
// once. Its registers hold the queries and the sums only if no warp holds both, so the warps have two roles:
//
//     4 scorers   | copy, score tile 1 | copy, score tile 2  | copy, score tile 3  |      each a quarter of the dims
//     4 summers                        | softmax 1 | sums 1  | softmax 2 | sums 2  |
//
// Summers divide the softmax by columns, and the sums by dims. All that they trade goes through shared memory, as
// the lanes hold it.

constexpr int OWNED = (COLUMN_TILES + TEAM - 1) / TEAM;  // tiles of columns in one summer's softmax
constexpr int PRECISE_STAGES = RECENT ? STAGES / 2 : STAGES;
constexpr int SCORED_BARRIER = 1, WEIGHED_BARRIER = 2;

static_assert(THREADS == 2 * TEAM * 32, "each share of the dims has a scorer and a summer");
static_assert(PRECISE_STAGES >= 3, "one tile is summed, one scored, and one on its way");

struct alignas(16) Weighed { unsigned weights[2]; float decays[2]; };
struct alignas(16) Finished { float lows[2], shares[2]; };

struct Memory {
  union alignas(128) {
    Stage<CODE> main[STAGES];
    Stage<PRECISE_CODE> precise[PRECISE_STAGES];
  } rings[TEAM];
  float4 scores[2][TEAM][COLUMN_TILES][32];  // by the tile's parity
  Weighed weighed[COLUMN_TILES][32];
  Finished finished[COLUMN_TILES][4];
  alignas(16) char scratch[RECENT ? TEAM * sizeof(ByDim) : 16];
};
static_assert(sizeof(Memory) <= SHARED_BYTES, "cuda_decode.py reserves too little shared memory");

template <Code C, int DEPTH>
DEVICE void score_tiles(const Job& job, Memory& memory, Stage<C> (&ring)[DEPTH], int member, int lane) {
  constexpr int AHEAD = DEPTH - 2;  // the summers are one tile behind
  const Pass<C> pass(job, lane);
  if (pass.begin >= pass.end) return;
  int slabs[AHEAD + 1];
#pragma unroll
  for (int stage = 0; stage <= AHEAD; stage++) slabs[stage] = pass.slab(pass.begin + stage * TILE);
  await_inputs();
#pragma unroll
  for (int stage = 0; stage < AHEAD; stage++) pass.copy(ring[stage], pass.begin + stage * TILE, slabs[stage], job, member, lane);
  int next_slab = slabs[AHEAD];
  const Scorer<C, COLUMN_TILES> scorer(job, member, lane);

  for (int at = pass.begin, current = 0; at < pass.end; at += TILE, current = current + 1 < DEPTH ? current + 1 : 0) {
    pass.copy(ring[current < 2 ? current + AHEAD : current - 2], at + AHEAD * TILE, next_slab, job, member, lane);
    next_slab = pass.slab(at + (AHEAD + 1) * TILE);
    await_copies<AHEAD>();
    __syncwarp();
    float scores[COLUMN_TILES][4] = {};
    scorer.score(scores, pass, ring[current], lane);
#pragma unroll
    for (int n = 0; n < COLUMN_TILES; n++)
      memory.scores[unsigned(at) / TILE % 2][member][n][lane] = {scores[n][0], scores[n][1], scores[n][2], scores[n][3]};
    sync_threads(SCORED_BARRIER, THREADS);
  }
}

struct Summer {
  const Job& job;
  Memory& memory;
  const int member, lane;
  Softmax<OWNED> softmax;

  __device__ __forceinline__ int owned_tile(int n) const { return member * OWNED + n; }

  template <Code C> __device__ __forceinline__ void weigh(const Pass<C>& pass, const Stage<C>& stage, int at) {
    float scores[OWNED][4], decays[OWNED][2];
#pragma unroll
    for (int n = 0; n < OWNED; n++) {
      decays[n][0] = decays[n][1] = 1;
#pragma unroll
      for (int scorer = 0; scorer < TEAM; scorer++) {
        const float4 part = memory.scores[unsigned(at) / TILE % 2][scorer][min(owned_tile(n), COLUMN_TILES - 1)][lane];
        const float parts[4] = {part.x, part.y, part.z, part.w};
#pragma unroll
        for (int i = 0; i < 4; i++) scores[n][i] = scorer ? scores[n][i] + parts[i] : parts[i];
      }
    }
    unsigned weights[OWNED][2];
    softmax.weigh(weights, scores, job, pass, stage, at, lane, [&](int n, int h, float by) { decays[n][h] = by; });
#pragma unroll
    for (int n = 0; n < OWNED; n++)
      if (owned_tile(n) < COLUMN_TILES)
        memory.weighed[owned_tile(n)][lane] = {{weights[n][0], weights[n][1]}, {decays[n][0], decays[n][1]}};
  }

  template <Code C, int DEPTH> __device__ __forceinline__ void sum_tiles(Sums<C, COLUMN_TILES>& sums, const Stage<C> (&ring)[DEPTH]) {
    const Pass<C> pass(job, lane);
    for (int at = pass.begin, current = 0; at < pass.end; at += TILE, current = current + 1 < DEPTH ? current + 1 : 0) {
      sync_threads(SCORED_BARRIER, THREADS);
      if (owned_tile(0) < COLUMN_TILES) weigh(pass, ring[current], at);
      sync_threads(WEIGHED_BARRIER, TEAM * 32);

      unsigned weights[COLUMN_TILES][2];
      float least_decay = 1;
#pragma unroll
      for (int n = 0; n < COLUMN_TILES; n++) {
        const Weighed weighed = memory.weighed[n][lane];
        weights[n][0] = weighed.weights[0];
        weights[n][1] = weighed.weights[1];
        least_decay = fminf(least_decay, fminf(weighed.decays[0], weighed.decays[1]));
      }
      if (__any_sync(ALL_LANES, least_decay < 1)) {
#pragma unroll
        for (int i = 0; i < 2 * COLUMN_TILES; i++) sums.decay(i / 2, i % 2, memory.weighed[i / 2][lane].decays[i % 2]);
      }
      sums.add(weights, pass, ring[current], lane);
    }
  }

  __device__ __forceinline__ void write(const Sums<CODE, COLUMN_TILES>& sums) {
    softmax.finish();
#pragma unroll
    for (int i = 0; i < 2 * OWNED; i++) {
      const int n = i / 2, h = i % 2, column = owned_tile(n) * 8 + lane * 2 + h;
      if (lane >= 4 || column >= job.columns()) continue;
      memory.finished[owned_tile(n)][lane].lows[h] = softmax.lows[n][h];
      memory.finished[owned_tile(n)][lane].shares[h] = 1 / softmax.totals[n][h];
      job.log_sums[job.output(column)] = softmax.peaks[n][h] + fast_log2(softmax.totals[n][h]);
    }
    sync_threads(WEIGHED_BARRIER, TEAM * 32);
#pragma unroll
    for (int i = 0; i < 2 * COLUMN_TILES; i++) {
      const int n = i / 2, h = i % 2, column = n * 8 + lane % 4 * 2 + h;
      if (column >= job.columns()) continue;
      const Finished& finished = memory.finished[n][lane % 4];
      float* means = job.means + job.output(column) * VALUE_DIM + member * WARP_DIMS;
      sums.write(means, n, h, finished.lows[h], finished.shares[h], lane);
    }
  }
};

DEVICE void attend(const Job& job) {
  const int lane = threadIdx.x % 32;
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);  // tells the compiler that all lanes agree
  const int member = warp % TEAM;
  Memory& memory = *(Memory*)shared_memory;
  auto& rings = memory.rings[member];
  if (warp < TEAM) {
    if (RECENT) {
      score_tiles(job, memory, rings.precise, member, lane);
      sync_threads(SCORED_BARRIER, THREADS);  // until the summers have left the ring
    }
    score_tiles(job, memory, rings.main, member, lane);
  } else {
    Summer summer{job, memory, member, lane, {job, member * OWNED, lane}};
    Sums<CODE, COLUMN_TILES> sums;
    await_inputs();
    if (RECENT) {
      Sums<PRECISE_CODE, COLUMN_TILES> precise_sums;
      summer.sum_tiles(precise_sums, rings.precise);
      sync_threads(SCORED_BARRIER, THREADS);
      sums.resume(precise_sums, ((ByDim*)memory.scratch)[member], lane);
    }
    summer.sum_tiles(sums, rings.main);
    summer.write(sums);
  }
}

// Attends for 8 or 16 columns, with warps that run on their own: what triton_decode.py computes, at the speed of memory.
//
// Each warp streams tiles through its own ring of shared memory, and takes all three steps of products.cu. A head too
// wide for one warp's registers is divided between a team of two, which add up their scores. A block's teams take the
// split's tiles in turn, and meet only when it ends. `Queries` is from float_queries.cu or integer_queries.cu.

constexpr int TEAMS = WARPS / TEAM;

static_assert(WARP_DIMS * TEAM == VALUE_DIM, "a warp sums the dims that it scores");
static_assert(TEAM == 1 || TEAM == 2, "a warp trades scores with one other");
static_assert(TEAMS < 16, "each team has a named barrier, beside the block's");

constexpr int PIECE_DIMS = HALF_MEANS ? 8 : 4;  // the teams are merged 16 bytes at a time
using Piece = Means<PIECE_DIMS>;

struct alignas(16) Scores { ResultTile tiles[COLUMN_TILES][32]; };  // by lane

struct alignas(128) WarpMemory {
  union {
    Stage ring[STAGES];
    Piece means[COLUMNS][WARP_DIMS / PIECE_DIMS + 1];  // the padding keeps the columns in different banks
  };
  Scores scores[TEAM > 1 ? 2 : 1];  // by the tile's parity, so that one barrier a tile is enough
  float log_sums[COLUMNS];
};

struct Memory {
  WarpMemory warps[WARPS];
  Queries::Memory queries;
};
static_assert(sizeof(Memory) <= SHARED_BYTES, "cuda_decode.py reserves too little shared memory");

struct Warp {
  const Job& job;
  Memory& memory;
  const Tiles& tiles;
  const unsigned warp;
  const int lane;
  Softmax softmax;
  int parity = 0;
  // Its team takes every TEAMS-th tile. Each lane looks up the slab for one of 32 turns.
  unsigned turn = 0;
  int slabs = tiles.slab(first_tile() + lane * TEAMS);

  __device__ __forceinline__ int first_tile() const { return warp / TEAM; }

  __device__ __forceinline__ void copy_next(int stage) {
    const int tile = first_tile() + turn * TEAMS;
    tiles.copy(memory.warps[warp].ring[stage], tile, __shfl_sync(ALL_LANES, slabs, turn % 32));
    if (++turn % 32 == 0) slabs = tiles.slab(tile + (1 + lane) * TEAMS);
  }

  __device__ __forceinline__ void add_team_scores(Result& scores) {
    parity ^= 1;
#pragma unroll
    for (int i = 0; i < ELEMENTS; i++) memory.warps[warp].scores[parity].tiles[i / 4][lane][i % 4] = scores[i];
    sync_threads(1 + warp / TEAM, TEAM * 32);
#pragma unroll
    for (int i = 0; i < ELEMENTS; i++) scores[i] += memory.warps[warp ^ 1].scores[parity].tiles[i / 4][lane][i % 4];
  }

  __device__ __forceinline__ void add_tile(Sums& sums, const Result& scores, const Stage& stage) {
    Weights weights;
    if (__any_sync(ALL_LANES, softmax.weigh(weights, scores))) {
      softmax.find_peaks(scores);
#pragma unroll
      for (int own = 0; own < OWN_COLUMNS; own++) sums.decay(own, softmax.raise(own));
      softmax.weigh(weights, scores);
    }
    softmax.count();
#pragma unroll
    for (int i = 0; i < 2 * COLUMN_TILES; i++) weights[i / 2][i % 2] = transpose(weights[i / 2][i % 2]);
#pragma unroll
    for (int step = 0; step < Sums::STEPS; step++) {
      unsigned words[4];
      load_matrices<true>(words, tiles.values.fragment(stage.values, step, lane));
#pragma unroll
      for (int p = 0; p < PLANES; p++) {
        Operand plane;
        summed_operand(plane, words, p);
#pragma unroll
        for (int c = 0; c < COLUMN_TILES; c++) mma<BFLOAT>(tile_of(sums.parts[step][p], c), plane, weights[c]);
      }
    }
  }

  // Copies run STAGES tiles ahead. Only the first has started, since the queries would queue behind the others.
  __device__ __forceinline__ void stream() {
    const Queries queries(job, memory.queries, tiles.member, lane);
    for (int stage = 1; stage < STAGES; stage++) copy_next(stage);
    Sums sums;
    for (int tile = first_tile(), at = 0; tile < tiles.count; tile += TEAMS, at = at + 1 < STAGES ? at + 1 : 0) {
      Stage& stage = memory.warps[warp].ring[at];
      await_copies<STAGES - 1>();
      tiles.unfold(stage, tile);
      Result scores = {};
      queries.score(scores, tiles, stage);
      if (TEAM > 1) add_team_scores(scores);
      softmax.mask(scores, tiles, stage, tile);
      add_tile(sums, scores, stage);
      __syncwarp();
      copy_next(at);
    }
    finish(sums);
  }

  // Leaves what this warp found in its ring.
  __device__ __forceinline__ void finish(const Sums& sums) {
    softmax.finish();
#pragma unroll
    for (int own = 0; own < OWN_COLUMNS; own++) {
      const int column = column_of(own, lane);
      if (column >= job.columns()) continue;
      memory.warps[warp].log_sums[column] = softmax.peaks[own] + fast_log2(softmax.totals[own]);
      sums.write((Means<PLANES>*)memory.warps[warp].means[column], own, softmax.lows[own], softmax.totals[own], lane);
    }
  }
};

// Only the first `teams` had any tile. In a wide head, a thread's weights serve two pieces.
DEVICE void merge_teams(const Job& job, const Memory& memory, int teams) {
  constexpr unsigned PIECES = VALUE_DIM / PIECE_DIMS, WARP_PIECES = PIECES / TEAM;
  constexpr unsigned OWN_PIECES = VALUE_DIM > 256 ? 2 : 1, COLUMN_THREADS = PIECES / OWN_PIECES;
#pragma unroll 1
  for (unsigned at = threadIdx.x; at < job.columns() * COLUMN_THREADS; at += THREADS) {
    const unsigned column = at / COLUMN_THREADS, first_piece = at % COLUMN_THREADS;
    float weights[TEAMS], peak = NO_PEAK, total = 0;
#pragma unroll
    for (int team = 0; team < TEAMS; team++)
      peak = fmaxf(peak, weights[team] = team < teams ? memory.warps[team * TEAM].log_sums[column] : NO_SCORE);
#pragma unroll
    for (int team = 0; team < TEAMS; team++) total += weights[team] = fast_exp2(weights[team] - peak);
    if (first_piece == 0) job.log_sums[job.output(column)] = peak + fast_log2(total);
    const float share = __fdividef(1, total);
#pragma unroll
    for (int own = 0; own < OWN_PIECES; own++) {
      const unsigned piece = first_piece + own * COLUMN_THREADS;
      Piece merged = {};
#pragma unroll
      for (int team = 0; team < TEAMS; team++) {
        // An idle team has no weight, but its memory may hold NaN.
        const WarpMemory& theirs = memory.warps[(team < teams ? team * TEAM : 0) + piece / WARP_PIECES];
        merged.add(theirs.means[column][piece % WARP_PIECES], weights[team] * share);
      }
      merged.saturate();
      ((Piece*)job.means)[size_t(job.output(column)) * PIECES + piece] = merged;
    }
  }
}

DEVICE void attend(const Job& job) {
  const int lane = threadIdx.x % 32;
  const unsigned warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);  // tells the compiler that all lanes agree
  Memory& memory = *(Memory*)shared_memory;
  const Tiles tiles(job, warp % TEAM, lane);
  Warp self{job, memory, tiles, warp, lane};
  tiles.prefetch(self.first_tile(), __shfl_sync(ALL_LANES, self.slabs, 0));
  await_inputs();  // any tile may be this step's: a chunk can pose as many runs
  Queries::prepare(job, memory.queries, warp, lane, [&] { self.copy_next(0); });
  if (self.first_tile() < tiles.count) self.stream();
  __syncthreads();
  merge_teams(job, memory, tiles.count);
}

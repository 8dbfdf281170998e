// Attends to KV splits with warps that run on their own: what triton_decode.py computes, at the speed of memory.
//
// A block takes one split, for up to 8 query heads of one KV head. Each warp streams tiles through its own ring of
// shared memory, and hands their planes to the tensor cores with the tokens on the long side:
//
//     scores [16 tokens x 8 heads] += K   [16 tokens x 16 words] * queries [16 words x 8 heads]
//     sums   [16 words x 8 heads]  += V^T [16 words x 16 tokens] * weights [16 tokens x 8 heads]
//
// Of either result, element i of a lane is row `lane / 4 + 8 * (i / 2)` and head `2 * (lane % 4) + i % 2`.
//
// A head too wide for one warp's registers is divided between a *team* of two, which add up their scores.
// A block's teams take the split's tiles in turn, and meet only when it ends.
//
// It follows tiles.cu. cuda_decode.py supplies the constants in capitals that are not defined.

constexpr int WARPS = TEAMS * TEAM;
constexpr int HEAD_TILES = (GROUP + 7) / 8;
constexpr bool COMPACT = KEY_DIM < VALUE_DIM;  // then V also stands for the dims of K that rope leaves alone
constexpr int QUERY_DIM = KEY_DIM + (COMPACT ? VALUE_DIM : 0);
constexpr float NO_PEAK = -1e30f, NO_SCORE = -3e38f;
constexpr float PEAK_SLACK = 6;  // the running peak may lag by this many powers of two, so it seldom moves

static_assert(TEAM == 1 || TEAM == 2, "a warp trades scores with one other");
static_assert(TEAMS < 16, "each team has a named barrier, beside the block's");
static_assert(Values::DIMS <= 256, "a warp's sums fit in its registers");
static_assert(Values::DIMS % 4 == 0, "the teams are merged four dims at a time");

struct alignas(128) WarpMemory {
  union {
    Stage ring[STAGES];
    float means[GROUP < 8 ? GROUP : 8][Values::DIMS + 4];
  };
  float4 scores[TEAM > 1 ? 2 : 1][32];  // by the tile's parity, so that one barrier a tile is enough
  float peaks[8], totals[8];
};
static_assert(sizeof(WarpMemory) * WARPS <= SHARED_BYTES, "cuda_decode.py reserves too little shared memory");

// The query heads' dims for one side, held as the second operand of every step and plane.
template <class S> struct Query {
  unsigned parts[S::STEPS][PLANES][2];
  float sums[2];  // over the dims, for this lane's two heads

  __device__ __forceinline__ void load(const unsigned short* head, bool live, int lane) {
    struct alignas(4 * PLANES) Run { unsigned short dims[2][PLANES]; };
    constexpr unsigned ONES = 0x3c003c00;
    float total[4] = {};
#pragma unroll
    for (int step = 0; step < S::STEPS; step++) {
#pragma unroll
      for (int half = 0; half < 2; half++) {
        const int dim = (step * 16 + half * 8 + lane % 4 * 2) * PLANES;
        const Run run = live && dim < S::DIMS ? *(const Run*)(head + dim) : Run{};
#pragma unroll
        for (int plane = 0; plane < PLANES; plane++)
          parts[step][plane][half] = run.dims[0][plane] | unsigned(run.dims[1][plane]) << 16;
      }
    }
#pragma unroll
    for (int part = 0; INTEGER && part < S::STEPS * PLANES; part++)  // a product with ones sums the dims
      mma<false>(total, {ONES, ONES, ONES, ONES}, parts[part / PLANES][part % PLANES]);
    sums[0] = total[0];
    sums[1] = total[1];
  }

  // Adds this side's part of the scores. Scales apply to that small result, never to the tile.
  __device__ __forceinline__ void score(float (&scores)[4], const S& side, const char* tile, const Scale (&scales)[2],
                                        int lane) const {
    float dots[2][4] = {};  // two chains, which also keeps the planes of either unit apart
#pragma unroll
    for (int step = 0; step < S::STEPS; step++) {
      unsigned w[4];
      load_matrices<false>(w, side.fragment(tile, step, lane));
#pragma unroll
      for (int p = 0; p < PLANES; p++)
        mma<BFLOAT>(dots[(step * PLANES + p) % 2],
                    {plane_of(w[0], p), plane_of(w[1], p), plane_of(w[2], p), plane_of(w[3], p)}, parts[step][p]);
    }
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const float dot = dots[0][i] + dots[1][i] * (plane_unit(1) / plane_unit(0));
      scores[i] += dot * (plane_unit(0) * scales[i / 2].step);
      if (INTEGER) scores[i] += scales[i / 2].low * sums[i % 2];
    }
  }
};

template <class Combine> DEVICE float over_tokens(float x, Combine combine) {
  for (int distance = 4; distance < 32; distance *= 2) x = combine(x, __shfl_xor_sync(ALL_LANES, x, distance));
  return x;
}

// The online softmax of one warp, for the two heads of each lane.
struct Softmax {
  float peaks[2] = {NO_PEAK, NO_PEAK};
  float weights[2] = {};  // summed over this lane's tokens, as are the lows
  float lows[2] = {};
  float sums[Values::STEPS][PLANES][4] = {};

  __device__ __forceinline__ void add(const float (&scores)[4], const Values& side, const char* tile,
                                      const Scale (&scales)[2], int lane) {
    // The 16-bit operand is a probability times V's step. Track the peak of that, so it cannot underflow.
    const float logs[2] = {SCALED ? fast_log2(scales[0].step) : 0, SCALED ? fast_log2(scales[1].step) : 0};
    const float tops[2] = {fmaxf(scores[0] + logs[0], scores[2] + logs[1]),
                           fmaxf(scores[1] + logs[0], scores[3] + logs[1])};
    const bool outgrown = tops[0] > peaks[0] + PEAK_SLACK || tops[1] > peaks[1] + PEAK_SLACK;
    if (__any_sync(ALL_LANES, outgrown)) raise_peaks(tops);
    float operand[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const float p = fast_exp2(scores[i] - peaks[i % 2]);
      weights[i % 2] += p;
      if (INTEGER) lows[i % 2] += p * scales[i / 2].low;
      operand[i] = p * scales[i / 2].step;
    }
    const unsigned by_head[2] = {transpose(pack<BFLOAT>(operand[0], operand[1])),
                                 transpose(pack<BFLOAT>(operand[2], operand[3]))};
#pragma unroll
    for (int step = 0; step < Values::STEPS; step++) {
      unsigned w[4];
      load_matrices<true>(w, side.fragment(tile, step, lane));
#pragma unroll
      for (int p = 0; p < PLANES; p++)
        mma<BFLOAT>(sums[step][p],
                    {summed_plane(w[0], p), summed_plane(w[2], p), summed_plane(w[1], p), summed_plane(w[3], p)}, by_head);
    }
  }

  __device__ __forceinline__ void raise_peaks(const float (&tops)[2]) {
#pragma unroll
    for (int h = 0; h < 2; h++) {
      const float peak = over_tokens(fmaxf(tops[h], peaks[h]), [](float a, float b) { return fmaxf(a, b); });
      const float decay = fast_exp2(peaks[h] - peak);
      peaks[h] = peak;
      weights[h] *= decay;
      lows[h] *= decay;
#pragma unroll
      for (int part = 0; part < Values::STEPS * PLANES; part++) {
        sums[part / PLANES][part % PLANES][h] *= decay;
        sums[part / PLANES][part % PLANES][h + 2] *= decay;
      }
    }
  }

  // Merge the block's teams, and write the split's means and log-sums for `heads` heads.
  __device__ __forceinline__ void finish(WarpMemory* memory, float* means, float* log_sums, int heads, int warp, int lane) {
    const auto plus = [](float a, float b) { return a + b; };
#pragma unroll
    for (int h = 0; h < 2; h++) {
      weights[h] = over_tokens(weights[h], plus);
      lows[h] = over_tokens(lows[h], plus);
      if (lane < 4) {
        memory[warp].peaks[2 * lane + h] = peaks[h];
        memory[warp].totals[2 * lane + h] = weights[h];
      }
    }
    __syncthreads();

    // Each warp leaves its sums in its ring, weighted by its share of the whole softmax.
#pragma unroll
    for (int h = 0; h < 2; h++) {
      const int head = lane % 4 * 2 + h;
      if (head >= heads) continue;
      float peak = NO_PEAK, total = 0;
      for (int other = 0; other < WARPS; other += TEAM) peak = fmaxf(peak, memory[other].peaks[head]);
      for (int other = 0; other < WARPS; other += TEAM)
        total += memory[other].totals[head] * fast_exp2(memory[other].peaks[head] - peak);
      if (threadIdx.x < 4) log_sums[head] = peak + fast_log2(total);
      const float share = fast_exp2(peaks[h] - peak) / total;
#pragma unroll
      for (int part = 0; part < Values::STEPS * PLANES * 2; part++) {
        const int step = part / (2 * PLANES), half = part / PLANES % 2, plane = part % PLANES;
        const int dim = (step * 16 + half * 8 + lane / 4) * PLANES + plane;
        const float sum = sums[step][plane][2 * half + h] - (plane == 2 ? sums[step][PLANES - 1][2 * half + h] : 0);
        if (dim < Values::DIMS) memory[warp].means[head][dim] = (sum * plane_unit(plane) + lows[h]) * share;
      }
    }
    __syncthreads();

    for (int at = threadIdx.x * 4; at < heads * VALUE_DIM; at += WARPS * 32 * 4) {
      float4 mean = {};
      for (int other = at % VALUE_DIM / Values::DIMS; other < WARPS; other += TEAM) {
        const float4 part = *(const float4*)&memory[other].means[at / VALUE_DIM][at % Values::DIMS];
        mean.x += part.x, mean.y += part.y, mean.z += part.z, mean.w += part.w;
      }
      *(float4*)(means + at) = mean;
    }
  }
};

KERNEL(WARPS * 32, BLOCKS_PER_SM)
attend_splits(const unsigned short* queries, const int4* splits, float* means, float* log_sums, const char* codes,
             const char* scales, const int* table, int table_stride, int slab_bytes, float score_scale) {
  const int lane = threadIdx.x % 32;
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);  // tells the compiler that all lanes agree
  const int team = warp / TEAM, member = warp % TEAM;
  const int entry = blockIdx.x / (KV_HEADS * HEAD_TILES), kv_head = blockIdx.x / HEAD_TILES % KV_HEADS;
  const int heads = min(8, GROUP - int(blockIdx.x % HEAD_TILES) * 8);
  const int first_head = kv_head * GROUP + blockIdx.x % HEAD_TILES * 8;
  WarpMemory* memory = (WarpMemory*)shared_memory;
  Stage* ring = memory[warp].ring;
  const Keys key_side(lane);
  const Values value_side(lane);
  // The splits and the table are settled before the kernel in heads.py lets this one start.
  const int4 split = __ldcg(splits + entry);
  const int row = split.x, slot = split.y, start = split.z, end = split.w;
  if (start >= end) return;
  table += (long long)slot * table_stride;
  codes += kv_head * SLAB_TOKENS * (Keys::ROW_BYTES + Values::ROW_BYTES);
  scales += (kv_head * 2 + lane / 4 % 2) * SLAB_TOKENS * 4 + lane % 4 * 16;  // four lanes copy each side's

  // Copies run STAGES - 1 tiles ahead of the arithmetic, and the table is read one tile ahead of them.
  const int first_tile = (start / TILE + team) * TILE;
  unsigned ahead = first_tile;
  const auto slab_at = [&](unsigned position) { return position < end ? table[position / SLAB_TOKENS] : 0; };
  const auto copy_tile = [&](Stage& stage, int slab) {
    if (ahead < end) {
      const long long base = (long long)slab * slab_bytes;
      const int place = ahead % SLAB_TOKENS, written_rows = end - ahead;
      const char* keys = codes + base + place * Keys::ROW_BYTES + member * Keys::BYTES;
      const char* values = codes + base + SLAB_TOKENS * Keys::ROW_BYTES + place * Values::ROW_BYTES + member * Values::BYTES;
      key_side.copy(stage.keys, keys, written_rows, lane);
      value_side.copy(stage.values, values, written_rows, lane);
      if (SCALED && lane < 8) copy_async((char*)stage.scales + lane * 16, scales + base + place * 4, true);
    }
    commit_copies();
    ahead += TEAMS * TILE;
  };
  int first_slabs[STAGES];
#pragma unroll
  for (int stage = 0; stage < STAGES; stage++) first_slabs[stage] = slab_at(ahead + stage * TEAMS * TILE);
  await_inputs();
#pragma unroll
  for (int stage = 0; stage < STAGES - 1; stage++) copy_tile(ring[stage], first_slabs[stage]);
  int next_slab = first_slabs[STAGES - 1];

  const unsigned short* query = queries + (row * KV_HEADS * GROUP + first_head + lane / 4) * QUERY_DIM;
  Query<Keys> key_query;
  Query<Values> value_query;
  key_query.load(query + member * Keys::DIMS, lane / 4 < heads, lane);
  if (COMPACT) value_query.load(query + KEY_DIM + member * Values::DIMS, lane / 4 < heads, lane);

  Softmax softmax;
  for (int first = first_tile, current = 0, parity = 0; first < end; first += TEAMS * TILE, parity ^= 1) {
    copy_tile(ring[current ? current - 1 : STAGES - 1], next_slab);
    next_slab = slab_at(ahead);
    await_copies<STAGES - 1>();
    __syncwarp();
    const Stage& stage = ring[current];
    current = current + 1 < STAGES ? current + 1 : 0;

    bool live[2];
    Scale key_scales[2], value_scales[2];
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const int token = lane / 4 + half * 8;
      live[half] = unsigned(first + token - start) < unsigned(end - start);
      key_scales[half] = scale_of(stage.scales[0][token], true);
      value_scales[half] = scale_of(stage.scales[1][token], live[half]);
    }
    float scores[4] = {};
    key_query.score(scores, key_side, stage.keys, key_scales, lane);
    if (COMPACT) value_query.score(scores, value_side, stage.values, value_scales, lane);
    if (TEAM > 1) {
      memory[warp].scores[parity][lane] = {scores[0], scores[1], scores[2], scores[3]};
      sync_threads(1 + team, TEAM * 32);
      const float4 other = memory[warp ^ 1].scores[parity][lane];
      scores[0] += other.x, scores[1] += other.y, scores[2] += other.z, scores[3] += other.w;
    }
#pragma unroll
    for (int i = 0; i < 4; i++) scores[i] = live[i / 2] ? scores[i] * score_scale : NO_SCORE;
    softmax.add(scores, value_side, stage.values, value_scales, lane);
    __syncwarp();
  }
  const int first_output = entry * KV_HEADS * GROUP + first_head;
  softmax.finish(memory, means + (long long)first_output * VALUE_DIM, log_sums + first_output, heads, warp, lane);
}

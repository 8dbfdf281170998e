// Attention to one tile, in three steps. Planes of codes go to the tensor cores with the tokens on the long side:
//
//     Scorer    scores [16 tokens x 8 columns] += K   [16 tokens x 16 words] * queries [16 words x 8 columns]
//     Softmax   weights = 2^(scores - peak) * V's step
//     Sums      sums   [16 words x 8 columns]  += V^T [16 words x 16 tokens] * weights [16 tokens x 8 columns]
//
// Of either result, element i of a lane is row `lane / 4 + 8 * (i / 2)` and column `2 * (lane % 4) + i % 2`.
// Each step takes N tiles of columns at once, so that a plane is masked out once for them all.

constexpr float NO_PEAK = -1e30f, NO_SCORE = -3e38f;
constexpr float LEAST_TOTAL = 0x1p-60f;  // a column may see no token of a split
constexpr float PEAK_SLACK = 6;          // the running peak may lag by this many powers of two, so it seldom moves
constexpr int WARP_DIMS = VALUE_DIM / TEAM;

static_assert(WARP_DIMS * COLUMN_TILES <= 640, "a warp's sums fit in its registers");

// The queries' dims that meet one side, held as the second operand of every step and plane.
template <Code C, int DIM, int N> struct Query {
  using S = Side<C, DIM>;
  static constexpr int P = PLANES<C>;
  unsigned parts[N][S::STEPS][P][2];
  float sums[N][2];  // over the dims, for this lane's two columns

  __device__ __forceinline__ void load(const Job& job, int first_dim, int lane) {
    struct alignas(4 * P) TwoWords { unsigned short dims[2][P]; };
#pragma unroll
    for (int n = 0; n < N; n++) {
      const unsigned short* query = job.query(8 * n + lane / 4) + first_dim;
#pragma unroll
      for (int half_step = 0; half_step < 2 * S::STEPS; half_step++) {
        const bool real = half_step < S::UNITS;
        const TwoWords words = real ? *(const TwoWords*)(query + (half_step * 8 + lane % 4 * 2) * P) : TwoWords{};
#pragma unroll
        for (int p = 0; p < P; p++) parts[n][half_step / 2][p][half_step % 2] = words.dims[0][p] | words.dims[1][p] << 16;
      }
    }
  }

  // A product with ones sums the dims, which `low` multiplies.
  __device__ __forceinline__ void sum_dims() {
    constexpr unsigned ONES = 0x3c003c00;
#pragma unroll
    for (int n = 0; INTEGER && n < N; n++) {
      float total[4] = {};
#pragma unroll
      for (int part = 0; part < S::STEPS * P; part++) mma<false>(total, {ONES, ONES, ONES, ONES}, parts[n][part / P][part % P]);
      sums[n][0] = total[0];
      sums[n][1] = total[1];
    }
  }

  // Adds this side's part of the scores. Scales apply to that small result, never to the tile.
  __device__ __forceinline__ void score(float (&scores)[N][4], const S& side, const char* tile,
                                        const unsigned (&scale_bits)[TILE], int lane) const {
    // Two chains keep the planes of either unit apart, and give a lone tile of columns two products to overlap.
    constexpr int CHAINS = C == UINT4 || N == 1 ? 2 : 1;
    float dots[N][2][4] = {};
#pragma unroll
    for (int step = 0; step < S::STEPS; step++) {
      unsigned w[4];
      load_matrices<false>(w, side.fragment(tile, step, lane));
#pragma unroll
      for (int p = 0; p < P; p++) {
        const unsigned plane[4] = {plane_of<C>(w[0], p), plane_of<C>(w[1], p), plane_of<C>(w[2], p), plane_of<C>(w[3], p)};
#pragma unroll
        for (int n = 0; n < N; n++) mma<BFLOAT>(dots[n][(step * P + p) % CHAINS], plane, parts[n][step][p]);
      }
    }
    const Scale scales[2] = {scale_of(scale_bits[lane / 4], true), scale_of(scale_bits[lane / 4 + 8], true)};
#pragma unroll
    for (int element = 0; element < 4 * N; element++) {
      const int n = element / 4, i = element % 4;
      float dot = dots[n][0][i];
      if (CHAINS == 2) dot += dots[n][1][i] * (plane_unit<C>(1) / plane_unit<C>(0));
      scores[n][i] += dot * (plane_unit<C>(0) * scales[i / 2].step);
      if (INTEGER) scores[n][i] += scales[i / 2].low * sums[n][i % 2];
    }
  }
};

// One member's part of the scores. Those of a team add up.
template <Code C, int N> struct Scorer {
  Query<C, KEY_DIM, N> of_keys;
  Query<C, VALUE_DIM, N> of_values;

  __device__ __forceinline__ Scorer(const Job& job, int member, int lane) {
    of_keys.load(job, member * Keys<C>::DIMS, lane);
    if (COMPACT) of_values.load(job, KEY_DIM + member * Values<C>::DIMS, lane);
    of_keys.sum_dims();
    if (COMPACT) of_values.sum_dims();
  }

  __device__ __forceinline__ void score(float (&scores)[N][4], const Pass<C>& pass, const Stage<C>& stage, int lane) const {
    of_keys.score(scores, pass.keys, stage.keys, stage.scales[0], lane);
    if (COMPACT) of_values.score(scores, pass.values, stage.values, stage.scales[1], lane);
  }
};

template <class Combine> DEVICE float over_tokens(float x, Combine combine) {
  for (int distance = 4; distance < 32; distance *= 2) x = combine(x, __shfl_xor_sync(ALL_LANES, x, distance));
  return x;
}

// The online softmax, for two columns a lane and tile.
template <int N> struct Softmax {
  int own[N][2];  // the positions of the columns' rows
  float peaks[N][2];
  float totals[N][2] = {}, lows[N][2] = {};  // over this lane's tokens, until `finish`

  __device__ __forceinline__ Softmax(const Job& job, int first_tile, int lane) {
#pragma unroll
    for (int i = 0; i < 2 * N; i++) {
      own[i / 2][i % 2] = job.position + job.row((first_tile + i / 2) * 8 + lane % 4 * 2 + i % 2);
      peaks[i / 2][i % 2] = NO_PEAK;
    }
  }

  // Turns the scores of the tile at `at` into weights. Where a peak rises, it calls `decay(n, h, factor)` first.
  template <Code C, class Decay>
  __device__ __forceinline__ void weigh(unsigned (&weights)[N][2], float (&scores)[N][4], const Job& job, const Pass<C>& pass,
                                        const Stage<C>& stage, int at, int lane, Decay decay) {
    Scale scales[2];
    float logs[2];
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const int token = lane / 4 + half * 8;
      scales[half] = scale_of(stage.scales[1][token], at + token < pass.end);  // later ones may never have been written
      logs[half] = SCALED ? fast_log2(scales[half].step) : 0;
    }

    // The 16-bit weight is a probability times V's step. Track the peak of that, so it cannot underflow.
    float tops[N][2];
    bool outgrown = false;
#pragma unroll
    for (int n = 0; n < N; n++) {
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const bool visible = pass.visible(own[n][i % 2], pass.position(at) + lane / 4 + i / 2 * 8);
        scores[n][i] = visible ? scores[n][i] * job.score_scale : NO_SCORE;
      }
#pragma unroll
      for (int h = 0; h < 2; h++) {
        tops[n][h] = fmaxf(scores[n][h] + logs[0], scores[n][h + 2] + logs[1]);
        outgrown |= tops[n][h] > peaks[n][h] + PEAK_SLACK;
      }
    }
    if (__any_sync(ALL_LANES, outgrown)) raise_peaks(tops, decay);

#pragma unroll
    for (int n = 0; n < N; n++) {
      float scaled[4];
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const float p = fast_exp2(scores[n][i] - peaks[n][i % 2]);
        totals[n][i % 2] += p;
        if (INTEGER) lows[n][i % 2] += p * scales[i / 2].low;
        scaled[i] = p * scales[i / 2].step;
      }
      weights[n][0] = transpose(pack<BFLOAT>(scaled[0], scaled[1]));
      weights[n][1] = transpose(pack<BFLOAT>(scaled[2], scaled[3]));
    }
  }

  template <class Decay> __device__ __forceinline__ void raise_peaks(const float (&tops)[N][2], Decay decay) {
#pragma unroll
    for (int i = 0; i < 2 * N; i++) {
      const int n = i / 2, h = i % 2;
      const float peak = over_tokens(fmaxf(tops[n][h], peaks[n][h]), [](float a, float b) { return fmaxf(a, b); });
      const float factor = fast_exp2(peaks[n][h] - peak);
      peaks[n][h] = peak;
      totals[n][h] *= factor;
      lows[n][h] *= factor;
      decay(n, h, factor);
    }
  }

  __device__ __forceinline__ void finish() {
    const auto plus = [](float a, float b) { return a + b; };
#pragma unroll
    for (int i = 0; i < 2 * N; i++) {
      totals[i / 2][i % 2] = fmaxf(over_tokens(totals[i / 2][i % 2], plus), LEAST_TOTAL);
      lows[i / 2][i % 2] = over_tokens(lows[i / 2][i % 2], plus);
    }
  }
};

// One tile of columns by a warp's dims, in shared memory. The padding keeps the columns in different banks.
using ByDim = float[8][WARP_DIMS + 4];

// The weighted sums of one member's dims of V, without the lows.
template <Code C, int N> struct Sums {
  static constexpr int P = PLANES<C>, STEPS = Values<C>::STEPS;
  float parts[N][STEPS][P][4] = {};

  __device__ __forceinline__ void add(const unsigned (&weights)[N][2], const Pass<C>& pass, const Stage<C>& stage, int lane) {
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
      unsigned w[4];
      load_matrices<true>(w, pass.values.fragment(stage.values, step, lane));
#pragma unroll
      for (int p = 0; p < P; p++) {
        const unsigned plane[4] = {summed_plane<C>(w[0], p), summed_plane<C>(w[2], p),
                                   summed_plane<C>(w[1], p), summed_plane<C>(w[3], p)};
#pragma unroll
        for (int n = 0; n < N; n++) mma<BFLOAT>(parts[n][step][p], plane, weights[n]);
      }
    }
  }

  __device__ __forceinline__ void decay(int n, int h, float factor) {
#pragma unroll
    for (int part = 0; part < STEPS * P; part++) {
      parts[n][part / P][part % P][h] *= factor;
      parts[n][part / P][part % P][h + 2] *= factor;
    }
  }

  // The sums for the dims of one word, which lie side by side.
  struct alignas(4 * P) Word { float dims[P]; };
  DEVICE int first_dim(int unit, int lane) { return (unit * 8 + lane / 4) * P; }

  // Writes `(sum + low) * share` for this lane's dims of one column.
  __device__ __forceinline__ void write(float* column, int n, int h, float low, float share, int lane) const {
#pragma unroll
    for (int unit = 0; unit < Values<C>::UNITS; unit++) {
      const int step = unit / 2, i = unit % 2 * 2 + h;
      Word word;
#pragma unroll
      for (int p = 0; p < P; p++) {
        const float sum = parts[n][step][p][i] - (p == 2 ? parts[n][step][P - 1][i] : 0);  // see `summed_plane`
        word.dims[p] = (sum * plane_unit<C>(p) + low) * share;
      }
      *(Word*)(column + first_dim(unit, lane)) = word;
    }
  }

  __device__ __forceinline__ void read(const float* column, int n, int h, int lane) {
#pragma unroll
    for (int unit = 0; unit < Values<C>::UNITS; unit++) {
      const int step = unit / 2, i = unit % 2 * 2 + h;
      const Word word = *(const Word*)(column + first_dim(unit, lane));
#pragma unroll
      for (int p = P - 1; p >= 0; p--)
        parts[n][step][p][i] = word.dims[p] * (1 / plane_unit<C>(p)) + (p == 2 ? parts[n][step][P - 1][i] : 0);
    }
  }

  // Goes on from the sums of another code, whose dims lie in other lanes.
  template <Code OTHER> __device__ __forceinline__ void resume(const Sums<OTHER, N>& other, ByDim& scratch, int lane) {
#pragma unroll
    for (int n = 0; n < N; n++) {
#pragma unroll
      for (int h = 0; h < 2; h++) other.write(scratch[lane % 4 * 2 + h], n, h, 0, 1, lane);
      __syncwarp();
#pragma unroll
      for (int h = 0; h < 2; h++) read(scratch[lane % 4 * 2 + h], n, h, lane);
      __syncwarp();
    }
  }
};

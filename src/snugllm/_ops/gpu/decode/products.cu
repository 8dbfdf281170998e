// Attention to one tile, in three steps. Planes of codes go to the tensor cores with the tokens on the long side:
//
//     scores  [16 tokens x 8 columns] += K   [16 tokens x 16 words] * queries [16 words x 8 columns]
//     weights [16 tokens x 8 columns]  = 2^(scores - peak) * V's step
//     sums    [16 words x 8 columns]  += V^T [16 words x 16 tokens] * weights [16 tokens x 8 columns]
//
// A lane holds four elements of each for every tile of 8 columns. Element i is in row `lane / 4 + 8 * (i / 2 % 2)`,
// and in the lane's column `i / 4 * 2 + i % 2`. Here is all but the products themselves.

constexpr int ELEMENTS = 4 * COLUMN_TILES, OWN_COLUMNS = 2 * COLUMN_TILES;
constexpr float NO_PEAK = -1e30f, NO_SCORE = -3e38f;
constexpr float LEAST_TOTAL = 0x1p-60f;  // a column may see no token of a split
constexpr float PEAK_SLACK = 6;          // the running peak may lag by this many powers of two, so it seldom moves
constexpr unsigned ONES = 0x3c003c00;    // two float16. A product with them sums a query's dims

static_assert(WARP_DIMS * COLUMN_TILES <= 640, "a warp's sums fit in its registers");

using Result = float[ELEMENTS];
using ByColumn = float[OWN_COLUMNS];
using Operand = unsigned[4];

DEVICE constexpr int own_column(int element) { return element / 4 * 2 + element % 2; }
DEVICE constexpr int element_of(int own, int half) { return own / 2 * 4 + half * 2 + own % 2; }
DEVICE int column_of(int own, int lane) { return own / 2 * 8 + lane % 4 * 2 + own % 2; }

// The first operand of a product, from the words that `load_matrices` gave.
template <Code C> DEVICE void scored_operand(Operand& a, const unsigned (&words)[4], int plane) {
#pragma unroll
  for (int i = 0; i < 4; i++) a[i] = plane_of<C>(words[i], plane);
}

template <Code C> DEVICE void summed_operand(Operand& a, const unsigned (&transposed)[4], int plane) {
#pragma unroll
  for (int i = 0; i < 4; i++) a[i] = summed_plane<C>(transposed[i % 2 * 2 + i / 2], plane);
}

// Adds one side's part of the scores, from its products. With two chains, the odd planes' are in the second.
// Scales apply to this small result, never to the tile.
template <Code C, int CHAINS>
DEVICE void add_scores(Result& scores, const Result (&dots)[CHAINS], const ByColumn& query_sums,
                       const unsigned* scale_bits, int lane) {
  const Scale scales[2] = {scale_of(scale_bits[lane / 4]), scale_of(scale_bits[lane / 4 + 8])};
#pragma unroll
  for (int i = 0; i < ELEMENTS; i++) {
    float dot = dots[0][i];
    if (CHAINS == 2) dot += dots[CHAINS - 1][i] * (plane_unit<C>(1) / plane_unit<C>(0));
    scores[i] += dot * (plane_unit<C>(0) * scales[i / 2 % 2].step);
    if (INTEGER) scores[i] += scales[i / 2 % 2].low * query_sums[own_column(i)];
  }
}

template <class Combine> DEVICE float over_tokens(float x, Combine combine) {
  for (int distance = 4; distance < 32; distance *= 2) x = combine(x, __shfl_xor_sync(ALL_LANES, x, distance));
  return x;
}

// One warp's online softmax. For each tile: `mask`, then `find_peaks` and `raise` if any lane asks, then `weigh`.
struct Softmax {
  ByColumn peaks;
  ByColumn totals = {}, lows = {};  // over this lane's tokens, until `finish`
  ByColumn tops;                    // of the tile in hand, as are the scales of V
  Scale scales[2];

  __device__ __forceinline__ Softmax() {
#pragma unroll
    for (int own = 0; own < OWN_COLUMNS; own++) peaks[own] = NO_PEAK;
  }

  // Hides what each column must not see of the tile at `at`. Returns whether one has outgrown its peak.
  template <Code C>
  __device__ __forceinline__ bool mask(Result& scores, const Job& job, const Pass<C>& pass, const Stage<C>& stage,
                                       int at, int lane) {
#pragma unroll
    for (int half = 0; half < 2; half++) scales[half] = scale_of(stage.scales[1][lane / 4 + half * 8]);
#pragma unroll
    for (int i = 0; i < ELEMENTS; i++) scores[i] *= job.score_scale;
    if (!pass.wholly_visible(job, at)) {
#pragma unroll
      for (int i = 0; i < ELEMENTS; i++) {
        const int token = lane / 4 + i / 2 % 2 * 8, position = job.position + job.row(column_of(own_column(i), lane));
        const bool written = at + token < pass.end;
        if (!written) scales[i / 2 % 2] = {1, 0};
        if (!written || !pass.visible(position, pass.position(at) + token)) scores[i] = NO_SCORE;
      }
    }
    const float logs[2] = {SCALED ? fast_log2(scales[0].step) : 0, SCALED ? fast_log2(scales[1].step) : 0};
    // The 16-bit weight is a probability times V's step. Track the peak of that, so it cannot underflow.
    bool outgrown = false;
#pragma unroll
    for (int own = 0; own < OWN_COLUMNS; own++) {
      tops[own] = fmaxf(scores[element_of(own, 0)] + logs[0], scores[element_of(own, 1)] + logs[1]);
      outgrown |= tops[own] > peaks[own] + PEAK_SLACK;
    }
    return outgrown;
  }

  __device__ __forceinline__ void find_peaks() {
#pragma unroll
    for (int own = 0; own < OWN_COLUMNS; own++)
      tops[own] = over_tokens(fmaxf(tops[own], peaks[own]), [](float a, float b) { return fmaxf(a, b); });
  }

  // Makes a column's top its peak. Returns the factor by which its sums must decay.
  __device__ __forceinline__ float raise(int own) {
    const float decay = fast_exp2(peaks[own] - tops[own]);
    peaks[own] = tops[own];
    totals[own] *= decay;
    lows[own] *= decay;
    return decay;
  }

  // Gives the second operand of the sums: for each tile of columns, its first 8 tokens and its last.
  __device__ __forceinline__ void weigh(unsigned (&weights)[COLUMN_TILES][2], const Result& scores) {
    Result scaled;
#pragma unroll
    for (int i = 0; i < ELEMENTS; i++) {
      const float p = fast_exp2(scores[i] - peaks[own_column(i)]);
      totals[own_column(i)] += p;
      if (INTEGER) lows[own_column(i)] += p * scales[i / 2 % 2].low;
      scaled[i] = p * scales[i / 2 % 2].step;
    }
#pragma unroll
    for (int i = 0; i < ELEMENTS; i += 2) weights[i / 4][i / 2 % 2] = transpose(pack<BFLOAT>(scaled[i], scaled[i + 1]));
  }

  __device__ __forceinline__ void finish() {
    const auto plus = [](float a, float b) { return a + b; };
#pragma unroll
    for (int own = 0; own < OWN_COLUMNS; own++) {
      totals[own] = fmaxf(over_tokens(totals[own], plus), LEAST_TOTAL);
      lows[own] = over_tokens(lows[own], plus);
    }
  }
};

// The weighted sums of a warp's dims of V, without the lows.
template <Code C> struct Sums {
  static constexpr int P = PLANES<C>, UNITS = WARP_DIMS / P / 8, STEPS = (UNITS + 1) / 2;
  Result parts[STEPS][P] = {};

  __device__ __forceinline__ void decay(int own, float factor) {
#pragma unroll
    for (int i = 0; i < STEPS * P * 2; i++) parts[i / 2 / P][i / 2 % P][element_of(own, i % 2)] *= factor;
  }

  // The sums for the dims of one word, which lie side by side.
  struct alignas(4 * P) Word { float dims[P]; };

  // Writes `(sum + low) * share` for this lane's dims of one of its columns.
  __device__ __forceinline__ void write(float* column, int own, float low, float share, int lane) const {
#pragma unroll
    for (int unit = 0; unit < UNITS; unit++) {
      const int step = unit / 2, i = element_of(own, unit % 2);
      Word word;
#pragma unroll
      for (int p = 0; p < P; p++) {
        const float sum = parts[step][p][i] - (p == 2 ? parts[step][P - 1][i] : 0);  // see `summed_plane`
        word.dims[p] = (sum * plane_unit<C>(p) + low) * share;
      }
      ((Word*)column)[unit * 8 + lane / 4] = word;
    }
  }

  // Goes on from the sums of the precise copies. A unit of these holds the dims of two of theirs, in other lanes:
  //
  //     lane / 4      | 0    | 1    | 2    | 3     | 4     | 5     | 6     | 7     |
  //     their dims    | 0-1  | 2-3  | 4-5  | 6-7   | 8-9   | 10-11 | 12-13 | 14-15 |      and 16 more in the next unit
  //     these dims    | 0-3  | 4-7  | 8-11 | 12-15 | 16-19 | 20-23 | 24-27 | 28-31 |
  __device__ __forceinline__ void resume(const Sums<PRECISE_CODE>& precise, int lane) {
    if constexpr (C != PRECISE_CODE) {
#pragma unroll
      for (int index = 0; index < UNITS * OWN_COLUMNS; index++) {
        const int unit = index / OWN_COLUMNS, own = index % OWN_COLUMNS, step = unit / 2, i = element_of(own, unit % 2);
#pragma unroll
        for (int p = P - 1; p >= 0; p--) {
          const int source = (lane / 4 * 2 + p / 2) % 8 * 4 + lane % 4;
          const float first = __shfl_sync(ALL_LANES, precise.parts[unit][p % 2][element_of(own, 0)], source);
          const float second = __shfl_sync(ALL_LANES, precise.parts[unit][p % 2][element_of(own, 1)], source);
          const float sum = (lane < 16 ? first : second) * (plane_unit<PRECISE_CODE>(0) / plane_unit<C>(p));
          parts[step][p][i] = sum + (p == 2 ? parts[step][P - 1][i] : 0);  // see `summed_plane`
        }
      }
    }
  }
};

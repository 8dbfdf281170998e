// Attention to one tile, in three steps. Planes of codes go to the tensor cores with the tokens on the long side:
//
//     scores  [16 tokens x 8 columns] += K   [16 tokens x 16 words] * queries [16 words x 8 columns]
//     weights [16 tokens x 8 columns]  = 2^(scores - peak) * V's step
//     sums    [16 words x 8 columns]  += V^T [16 words x 16 tokens] * weights [16 tokens x 8 columns]
//
// A lane holds four elements of each for every tile of 8 columns. Element i is in row `lane / 4 + 8 * (i / 2 % 2)`,
// and in the lane's column `i / 4 * 2 + i % 2`. Here is all but the products themselves.

constexpr int COLUMNS = 8 * COLUMN_TILES, ELEMENTS = 4 * COLUMN_TILES, OWN_COLUMNS = 2 * COLUMN_TILES;
constexpr float NO_PEAK = -1e30f, NO_SCORE = -3e38f;
constexpr float LEAST_TOTAL = 0x1p-60f;  // a column may see no token of a split
constexpr float MOST_WEIGHT = 256;       // a lane's weights may add up to this, so the running peak seldom moves
constexpr unsigned ONES = 0x3c003c00;    // two float16. A product with them sums a query's dims

static_assert(WARP_DIMS * COLUMN_TILES <= 640, "a warp's sums fit in its registers");

using Result = float[ELEMENTS];
using ByColumn = float[OWN_COLUMNS];
using Operand = unsigned[4];

// One tile of columns of a result.
using ResultTile = float[4];
DEVICE ResultTile& tile_of(Result& result, int column_tile) { return ((ResultTile*)result)[column_tile]; }

DEVICE constexpr int own_column(int element) { return element / 4 * 2 + element % 2; }
DEVICE constexpr int element_of(int own, int half) { return own / 2 * 4 + half * 2 + own % 2; }
DEVICE int column_of(int own, int lane) { return own / 2 * 8 + lane % 4 * 2 + own % 2; }

// The first operand of a product, from the words that `load_matrices` gave.
DEVICE void scored_operand(Operand& a, const unsigned (&words)[4], int plane) {
#pragma unroll
  for (int i = 0; i < 4; i++) a[i] = plane_of(words[i], plane);
}

DEVICE void summed_operand(Operand& a, const unsigned (&transposed)[4], int plane) {
#pragma unroll
  for (int i = 0; i < 4; i++) a[i] = summed_plane(transposed[i % 2 * 2 + i / 2], plane);
}

// Adds one side's part of the scores, from its products. Scales apply to this small result, never to the tile.
// `query_sums` already have the scores' scale.
DEVICE void add_scores(Result& scores, const Result& dots, const ByColumn& query_sums, const unsigned* scale_bits,
                       float score_scale, int lane) {
  const Scale scales[2] = {scale_of(scale_bits[lane / 4]), scale_of(scale_bits[lane / 4 + 8])};
#pragma unroll
  for (int i = 0; i < ELEMENTS; i++) {
    if (INTEGER) scores[i] += scales[i / 2 % 2].low * query_sums[own_column(i)];
    scores[i] += dots[i] * (scales[i / 2 % 2].step * (plane_unit(0) * score_scale));
  }
}

template <class Combine> DEVICE float over_tokens(float x, Combine combine) {
  for (int distance = 4; distance < 32; distance *= 2) x = combine(x, __shfl_xor_sync(ALL_LANES, x, distance));
  return x;
}

// The second operand of the sums, before its transposition: for each tile of columns, its first 8 tokens and its last.
using Weights = unsigned[COLUMN_TILES][2];

// One warp's online softmax. For each tile: `mask`, `weigh` and `count`. If any lane finds a weight too large, then
// `find_peaks`, `raise` and another `weigh` come before the last.
struct Softmax {
  ByColumn peaks;
  ByColumn totals = {}, lows = {};  // over this lane's tokens, until `finish`
  // Of the tile in hand:
  ByColumn tops;
  Result terms;
  Scale scales[2];    // of V
  float second_half;  // 0 where rows 8 to 15 are the same tokens again

  __device__ __forceinline__ Softmax() {
#pragma unroll
    for (int own = 0; own < OWN_COLUMNS; own++) peaks[own] = NO_PEAK;
  }

  // Hides what each column must not see of a tile.
  __device__ __forceinline__ void mask(Result& scores, const Tiles& tiles, const Stage& stage, int tile) {
    const int lane = tiles.lane;
#pragma unroll
    for (int half = 0; half < 2; half++) scales[half] = scale_of(stage.scales[1][lane / 4 + half * 8]);
    second_half = 1;
    if (tiles.plain(tile)) return;
    const bool precise = tiles.precise(tile);
    const int first = tiles.position(tile) + lane / 4, end = precise ? tiles.job.end : tiles.main_end;
    const int tokens[2] = {first, precise ? first : first + HALF_TILE};
    const bool written[2] = {tile < tiles.count && tokens[0] < end, tile < tiles.count && tokens[1] < end};
    second_half = !precise;
#pragma unroll
    for (int half = 0; half < 2; half++)
      scales[half] = {written[half] ? scales[half].step : 1, written[half] ? scales[half].low : 0};
#pragma unroll
    for (int own = 0; own < OWN_COLUMNS; own++) {
      const int position = tiles.job.position + tiles.job.row(column_of(own, lane));
      const float both = scores[element_of(own, 0)] + scores[element_of(own, 1)];
#pragma unroll
      for (int half = 0; half < 2; half++) {
        float& score = scores[element_of(own, half)];
        score = written[half] & Tiles::visible(position, tokens[half], precise) ? (precise ? both : score) : NO_SCORE;
      }
    }
  }

  // Returns whether a column has outgrown its peak.
  __device__ __forceinline__ bool weigh(Weights& weights, const Result& scores) {
    Result scaled;
    float sums[2] = {};
#pragma unroll
    for (int i = 0; i < ELEMENTS; i++) {
      terms[i] = fast_exp2(scores[i] - peaks[own_column(i)]);
      scaled[i] = terms[i] * scales[i / 2 % 2].step;
      sums[i % 2] = i < 2 ? scaled[i] : sums[i % 2] + scaled[i];
    }
#pragma unroll
    for (int i = 0; i < ELEMENTS; i += 2) weights[i / 4][i / 2 % 2] = pack<BFLOAT>(scaled[i], scaled[i + 1]);
    return sums[0] + sums[1] > MOST_WEIGHT;
  }

  __device__ __forceinline__ void count() {
#pragma unroll
    for (int i = 0; i < ELEMENTS; i++) {
      totals[own_column(i)] += terms[i] * (RECENT && i / 2 % 2 ? second_half : 1);
      if (INTEGER) lows[own_column(i)] += terms[i] * scales[i / 2 % 2].low;
    }
  }

  // The 16-bit weight is a probability times V's step. Track the peak of that, so it cannot underflow.
  __device__ __forceinline__ void find_peaks(const Result& scores) {
    const float logs[2] = {SCALED ? fast_log2(scales[0].step) : 0, SCALED ? fast_log2(scales[1].step) : 0};
#pragma unroll
    for (int own = 0; own < OWN_COLUMNS; own++) {
      const float top = fmaxf(scores[element_of(own, 0)] + logs[0], scores[element_of(own, 1)] + logs[1]);
      tops[own] = over_tokens(fmaxf(top, peaks[own]), [](float a, float b) { return fmaxf(a, b); });
    }
  }

  // Makes a column's top its peak. Returns the factor by which its sums must decay.
  __device__ __forceinline__ float raise(int own) {
    const float factor = fast_exp2(peaks[own] - tops[own]);
    peaks[own] = tops[own];
    decay(own, factor);
    return factor;
  }

  __device__ __forceinline__ void decay(int own, float factor) { totals[own] *= factor, lows[own] *= factor; }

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
struct Sums {
  static constexpr int P = PLANES, UNITS = WARP_DIMS / P / 8, STEPS = (UNITS + 1) / 2;
  Result parts[STEPS][P] = {};

  __device__ __forceinline__ void decay(int own, float factor) {
#pragma unroll
    for (int i = 0; i < STEPS * P * 2; i++) parts[i / 2 / P][i / 2 % P][element_of(own, i % 2)] *= factor;
  }

  // Writes `(sum + low) / total` for this lane's words of one of its columns.
  __device__ __forceinline__ void write(Means<P>* column, int own, float low, float total, int lane) const {
    const float share = __fdividef(1, total);
#pragma unroll
    for (int unit = 0; unit < UNITS; unit++) {
      const int step = unit / 2, i = element_of(own, unit % 2);
      float dims[P];
#pragma unroll
      for (int p = 0; p < P; p++) {
        const float sum = parts[step][p][i] - (p == 2 ? parts[step][P - 1][i] : 0);  // see `summed_plane`
        dims[p] = sum * (plane_unit(p) * share) + low * share;
      }
      column[unit * 8 + lane / 4] = Means<P>::of(dims);
    }
  }
};

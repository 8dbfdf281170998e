// How a warp of warp.cu scores compact rows of nibbles: with integer products, and its queries in shared memory.
//
// Such a row has few bytes and is read twice, so masking its planes would take longer than fetching it. Integer
// products take bytes as they are, and then one mask does in place of five. A byte is `even + 16 * odd`, so
//
//     q_even * even + q_odd * odd  =  (q_odd / 16) * byte  +  (q_even - q_odd / 16) * even
//
// Both factors become 16-bit integers, which adds less error than the queries' float16 has. Each is two products, one
// for its high byte and one for its low.

constexpr float LARGEST_FACTOR = 16000;  // then 16 times a sum over 512 dims still fits in 32 bits
constexpr float ROUNDER = 0x1.8p23f;     // adding it leaves the nearest integer in a float's low bits

static_assert(COMPACT && PLANES == 4 && TEAM == 1 && COLUMN_TILES == 1, "a warp scores whole rows for 8 columns");
static_assert(WARPS <= 8, "every warp converts a column");
static_assert(KEY_DIM % 64 == 0 && VALUE_DIM % 64 == 0 && VALUE_DIM <= 512, "a warp converts a side in whole steps");

// The second operands of one step, for the bytes or for the even dims.
struct alignas(16) Factors { unsigned highs[2], lows[2]; };

// The queries' dims that meet one side.
template <int DIM> struct Query {
  static constexpr int STEPS = DIM / 64;
  struct alignas(16) EightDims { unsigned short dims[8]; };
  struct Share { EightDims units[2]; };

  Factors factors[STEPS][2][32];
  alignas(8) ByColumn units[4], sums[4];  // by `lane % 4`

  // A warp converts one column. A lane takes a quarter of one step.
  DEVICE Share share(const unsigned short* query, int lane) {
    const EightDims* first = (const EightDims*)query + lane / 4 * 8 + lane % 4;
    return lane / 4 < STEPS ? Share{first[0], first[4]} : Share{};
  }

  __device__ __forceinline__ void convert(const Share& share, int column, float score_scale, int lane) {
    float dims[16], largest = 0x1p-24f, sum = 0;
#pragma unroll
    for (int i = 0; i < 16; i++) largest = fmaxf(largest, fabsf(dims[i] = widen<false>(share.units[i / 8].dims[i % 8])));
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2)
      largest = fmaxf(largest, __shfl_xor_sync(ALL_LANES, largest, distance));
    const float gain = __fdividef(LARGEST_FACTOR, largest);
    unsigned integers[2][8];
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const float of_byte = dims[2 * i + 1] * gain + ROUNDER, odd = of_byte - ROUNDER;
      const float of_even = (dims[2 * i] * gain - odd / 16) + ROUNDER;
      integers[0][i] = __float_as_uint(of_byte), integers[1][i] = __float_as_uint(of_even);
      sum += (of_even - ROUNDER) + odd * (17.f / 16);
    }
#pragma unroll
    for (int factor = 0; factor < 2; factor++) {
      Factors parted;
#pragma unroll
      for (int unit = 0; unit < 2; unit++) {
        const unsigned* x = integers[factor] + 4 * unit;
        const unsigned first = __byte_perm(x[0], x[1], 0x5140), second = __byte_perm(x[2], x[3], 0x5140);
        parted.lows[unit] = __byte_perm(first, second, 0x5410), parted.highs[unit] = __byte_perm(first, second, 0x7632);
      }
      if (lane / 4 < STEPS) factors[lane / 4][factor][column * 4 + lane % 4] = parted;
    }
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, distance);
    units[column / 2][column % 2] = largest * (1 / LARGEST_FACTOR / 16 / plane_unit(0));
    sums[column / 2][column % 2] = sum * (largest * (1 / LARGEST_FACTOR) * score_scale);
  }

  __device__ __forceinline__ void score(Result& scores, const Side<DIM>& side, const char* tile, const unsigned* scale_bits,
                                        float score_scale, int lane) const {
    int highs[2][4] = {}, lows[2][4] = {};
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
      Operand codes;
      load_matrices<false>(codes, side.fragment(tile, step, lane));
#pragma unroll
      for (int factor = 0; factor < 2; factor++) {
        const Factors parted = factors[step][factor][lane];
        mma_bytes<true>(highs[factor], codes, parted.highs);
        mma_bytes<false>(lows[factor], codes, parted.lows);
        for (unsigned& word : codes) word &= 0x0f0f0f0f;
      }
    }
    Result dots;
#pragma unroll
    for (int i = 0; i < ELEMENTS; i++) {
      const unsigned high = highs[0][i] + 16u * highs[1][i], low = lows[0][i] + 16u * lows[1][i];
      dots[i] = int(256 * high + low) * units[lane % 4][own_column(i)];
    }
    add_scores(scores, dots, sums[lane % 4], scale_bits, score_scale, lane);
  }
};

struct Queries {
  struct Memory {
    Query<KEY_DIM> of_keys;
    Query<VALUE_DIM> of_values;
  };
  const Memory& memory;

  // All the block's warps must call this, and it returns once their first tiles have landed. The queries are asked
  // for before those, or they would queue behind them.
  template <class Copy> DEVICE void prepare(const Job& job, Memory& memory, int warp, int lane, Copy copy_first_tile) {
#pragma unroll 1
    for (int column = warp; column < 8; column += WARPS) {
      const auto of_keys = Query<KEY_DIM>::share(job.query(column), lane);
      const auto of_values = Query<VALUE_DIM>::share(job.query(column) + KEY_DIM, lane);
      if (column == warp) copy_first_tile();
      memory.of_keys.convert(of_keys, column, job.score_scale, lane);
      memory.of_values.convert(of_values, column, job.score_scale, lane);
    }
    __syncthreads();
    await_copies<0>();  // or other blocks' first tiles would queue behind this one's second
  }

  __device__ __forceinline__ Queries(const Job&, const Memory& memory, int, int) : memory(memory) {}

  __device__ __forceinline__ void score(Result& scores, const Tiles& tiles, const Stage& stage) const {
    memory.of_keys.score(scores, tiles.keys, stage.keys, stage.scales[0], tiles.job.score_scale, tiles.lane);
    memory.of_values.score(scores, tiles.values, stage.values, stage.scales[1], tiles.job.score_scale, tiles.lane);
  }
};

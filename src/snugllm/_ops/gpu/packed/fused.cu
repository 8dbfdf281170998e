// A few tokens times a quantized matrix (see packed.py), at the speed of memory.
//
// A block streams its rows of the matrix, their scales and the tokens' inputs through a ring of shared memory.
// Each lane unpacks 16 bytes of a row at a time, and hands them to the tensor cores with the rows on the long
// side. A sum does not care about the order of its terms, so the lane just reads the inputs that match its codes.
//
//                      DEPTH columns: one stage of the ring
//              |  STEP  |  STEP  |  STEP  |  STEP  |  ...     a STEP is 64 bytes of a row, 16 for each lane of a quad
//   ROW_TILES  | warp 0 | warp 2 | warp 0 | warp 2 |
//    x 16 rows |        |        |        |        |          WARPS_DOWN = WARPS_ACROSS = STEPS = 2 here
//              | warp 1 | warp 3 | warp 1 | warp 3 |
//
// The warps across add their sums in shared memory. SPLITS blocks may share a row: a second kernel adds theirs.
//
// fused.py supplies the constants in capitals that are not defined here.

enum Code { UINT4, E2M1, UINT8, E4M3 };
enum Activation { NO_ACTIVATION, GELU_TANH, SILU };

constexpr Code CODE = Code(CODE_INDEX);
constexpr int THREADS = WARPS_DOWN * WARPS_ACROSS * 32;
constexpr int TOKEN_TILES = (TOKENS + 7) / 8;

// Down the matrix.
constexpr int ROWS = WARPS_DOWN * ROW_TILES * 16;
constexpr int STACK = ACTIVATION ? 2 : 1;  // rows that make one output: a gate and its up row
constexpr int BLOCK_OUTPUTS = ROWS / STACK;
constexpr int ROW_BLOCKS = (OUTPUTS + BLOCK_OUTPUTS - 1) / BLOCK_OUTPUTS;

// Across it.
constexpr int LANE_CODES = CODE < UINT8 ? 32 : 16;
constexpr int STEP = 4 * LANE_CODES;
constexpr int DEPTH = WARPS_ACROSS * STEPS * STEP;
constexpr int SPLIT_STAGES = ((INPUTS + DEPTH - 1) / DEPTH + SPLITS - 1) / SPLITS;
constexpr int GROUPS = (INPUTS + GROUP - 1) / GROUP;
constexpr int STAGE_GROUPS = (DEPTH + GROUP - 1) / GROUP;

static_assert(INPUTS % 32 == 0 && OUTPUTS % 16 == 0, "codes, scales and zeros are copied 16 bytes at a time");
static_assert(BLOCK_OUTPUTS % 16 == 0, "a copy of scales must not straddle gate and up rows");
static_assert(GROUP >= 16 && (GROUP % DEPTH == 0 || DEPTH % GROUP == 0), "a stage holds whole groups, or lies in one");
static_assert(TOKENS == 1 || TOKENS % 8 == 0, "tokens lie on the short side of an m16n8k16 product");
static_assert(SPLITS == 1 || (!ACTIVATION && !EXPERTS), "an activation or a share needs the whole sum");
static_assert(STAGES >= 2, "one stage is multiplied while another is filled");

constexpr bool BY_GROUP = TOKENS == 1 && CODE == UINT4 && HAS_SCALES && GROUP >= LANE_CODES;  // see `multiply_by_group`
constexpr int SCALE_BYTES = CODE == E2M1 ? 1 : 2;
constexpr unsigned ALL_LANES = 0xffffffff;

// Pairs of 16-bit floats.
constexpr unsigned ONES = BFLOAT ? 0x3f803f80 : 0x3c003c00;
constexpr unsigned NEGATIVE_ZEROS = 0x80008000;
constexpr unsigned MAGIC = BFLOAT ? 0x43004300 : 0x64006400;  // its last mantissa bit counts 1

// Within a row, 16-byte units are placed so that the lanes of a quarter warp read different banks.
struct Stage {
  uint4 codes[ROWS][DEPTH / LANE_CODES], inputs[TOKENS][DEPTH / 8];
  char scales[HAS_SCALES ? STAGE_GROUPS : 1][ROWS * SCALE_BYTES], zeros[HAS_ZEROS ? STAGE_GROUPS : 1][ROWS];
  char alignment[128 - (sizeof scales + sizeof zeros) % 128];

  DEVICE int code_place(int row, int unit) { return DEPTH > STEP ? unit ^ row % 2 * 4 : unit; }
  DEVICE int input_place(int token, int unit) {
    return BY_GROUP ? unit : unit ^ (LANE_CODES == 32 ? unit / 8 % 2 + token % 2 * 2 : token % 2);
  }
};

struct Memory {
  union {
    Stage ring[STAGES];
    float sums[WARPS_ACROSS][TOKENS][ROWS + 4];
  };
  int pairs[TOKENS];
  uint4 nothing[4];
};
static_assert(sizeof(Memory) <= SHARED_BYTES, "fused.py reserves too little shared memory");

// Two floats with this many exponent bits, at the top of either half of `bits`. As in unpack.py.
template <int EXPONENT_BITS, int MANTISSA_BITS> DEVICE unsigned small_floats(unsigned bits) {
  constexpr int SHIFT = (BFLOAT ? 8 : 5) - EXPONENT_BITS, SIZE = EXPONENT_BITS + MANTISSA_BITS;
  constexpr unsigned FIELDS = (((1 << SIZE) - 1) << (15 - SIZE - SHIFT)) * 0x10001;
  constexpr unsigned UNIT = (BFLOAT ? (255 - (1 << (EXPONENT_BITS - 1))) << 7 : (31 - (1 << (EXPONENT_BITS - 1))) << 10) * 0x10001;
  return fma_pairs<BFLOAT>(mask_into(bits >> SHIFT, FIELDS, bits & NEGATIVE_ZEROS), UNIT, NEGATIVE_ZEROS);
}

// What a lane knows about 16 bytes of one row.
struct Codes {
  static constexpr int SCALES = GROUP < LANE_CODES ? LANE_CODES / GROUP : 1;
  unsigned words[4], scales[SCALES], zeros[SCALES];

  __device__ __forceinline__ void load(const Stage& stage, int row, int unit) {
    const uint4 codes = stage.codes[row][Stage::code_place(row, unit)];
    words[0] = codes.x, words[1] = codes.y, words[2] = codes.z, words[3] = codes.w;
#pragma unroll
    for (int i = 0; i < SCALES; i++) {
      const int group = unsigned(unit * LANE_CODES) / GROUP + i;
      zeros[i] = HAS_ZEROS ? (unsigned char)stage.zeros[group][row] : CODE == UINT4 ? 8 : 128;
      if (!HAS_SCALES) continue;
      scales[i] = CODE == E2M1 ? small_floats<4, 3>((unsigned char)stage.scales[group][row] * 0x01000100u)
                               : ((const unsigned short*)stage.scales[group])[row] * 0x10001u;
    }
  }

  // The 4-bit codes 2i and 2i + 1, each plus the magic number.
  __device__ __forceinline__ unsigned raw(int i) const { return mask_into(words[i / 4] >> i % 4 * 4, 0x000f000f, MAGIC); }

  // Weights 2i and 2i + 1.
  __device__ __forceinline__ unsigned pair(int i) const {
    const int group = 2 * i * SCALES / LANE_CODES, byte = i % 2 * 2;
    const unsigned word = words[i * 8 / LANE_CODES], offset = zeros[group] * 0x10001 + (MAGIC | NEGATIVE_ZEROS);
    unsigned x;
    if (CODE == UINT4) x = fma_pairs<BFLOAT>(raw(i), ONES, offset);
    else if (CODE == E2M1) x = small_floats<2, 1>(word << (12 - i % 4 * 4));
    else if (CODE == E4M3) x = small_floats<4, 3>(__byte_perm(word, 0, 0x1404 + byte * 0x1010));
    else if (!BFLOAT) x = fma_pairs<false>(__byte_perm(word, MAGIC, 0x5150 + byte * 0x0101), ONES, offset);
    else {  // a bfloat16 holds a byte minus its zero, but not a byte plus the magic number
      const float zero = __uint_as_float(0x4b000000 | zeros[group]);
      const float low = __uint_as_float(__byte_perm(word, 0x4b000000, 0x7440 + byte)) - zero;
      const float high = __uint_as_float(__byte_perm(word, 0x4b000000, 0x7441 + byte)) - zero;
      x = __byte_perm(__float_as_uint(low), __float_as_uint(high), 0x7632);
    }
    return HAS_SCALES ? fma_pairs<BFLOAT>(x, scales[group], NEGATIVE_ZEROS) : x;
  }
};

// Calls `copy(row, unit)` for this thread's share of a table of 16-byte units.
template <int HEIGHT, int UNITS, class Copy> DEVICE void for_units(Copy copy) {
#pragma unroll
  for (unsigned first = 0; first < HEIGHT * UNITS; first += THREADS) {
    if (first + THREADS > HEIGHT * UNITS && first + threadIdx.x >= HEIGHT * UNITS) continue;
    if (THREADS % UNITS == 0) copy(first / UNITS + threadIdx.x / UNITS, threadIdx.x % UNITS);
    else copy((first + threadIdx.x) / UNITS, (first + threadIdx.x) % UNITS);
  }
}

// This block's part of the matrix. With an activation, its first half is gates and its second their up rows.
struct Weights {
  const char *codes, *scales, *zeros;
  int first_output;

  // Rows past the end repeat the last 16.
  __device__ __forceinline__ unsigned source(unsigned row) const {
    const unsigned output = first_output + row % BLOCK_OUTPUTS;
    return row / BLOCK_OUTPUTS * OUTPUTS + (OUTPUTS % BLOCK_OUTPUTS == 0 || output < OUTPUTS ? output : OUTPUTS - 16 + row % 16);
  }

  template <int BYTES> __device__ __forceinline__ void copy_groups(char* target, const char* table, unsigned column) const {
    for_units<STAGE_GROUPS, ROWS * BYTES / 16>([&](unsigned group, unsigned unit) {
      const unsigned index = column / GROUP + group;
      copy_async(target + group * ROWS * BYTES + unit * 16, table + (index * (STACK * OUTPUTS) + source(unit * 16 / BYTES)) * BYTES, index < GROUPS);
    });
  }

  __device__ __forceinline__ void copy(Stage& stage, unsigned column) const {
    for_units<ROWS, DEPTH / LANE_CODES>([&](unsigned row, unsigned unit) {
      const char* start = codes + ((long long)source(row) * (INPUTS / LANE_CODES) + unit) * 16;
      copy_async((char*)&stage.codes[row][Stage::code_place(row, unit)], start + column / LANE_CODES * 16,
                 INPUTS % DEPTH == 0 || column + unit * LANE_CODES < INPUTS);
    });
    if (HAS_SCALES) copy_groups<SCALE_BYTES>(stage.scales[0], scales, column);
    if (HAS_ZEROS) copy_groups<1>(stage.zeros[0], zeros, column);
  }
};

using Sums = float[ROW_TILES][TOKEN_TILES][4];

DEVICE void multiply(Sums& sums, const Stage& stage, int first_row, int step, int lane) {
  Codes codes[ROW_TILES][2];
#pragma unroll
  for (int i = 0; i < 2 * ROW_TILES; i++) codes[i / 2][i % 2].load(stage, first_row + i * 8 + lane / 4, step * 4 + lane % 4);
#pragma unroll
  for (int unit = 0; unit < LANE_CODES / 8; unit++) {
    uint4 inputs[TOKEN_TILES];
#pragma unroll
    for (int t = 0; t < TOKEN_TILES; t++) {
      const int token = TOKENS == 1 ? 0 : lane / 4;
      inputs[t] = stage.inputs[t * 8 + token][step * (STEP / 8) + Stage::input_place(token, lane % 4 * (LANE_CODES / 8) + unit)];
    }
#pragma unroll
    for (int i = 0; i < 2 * ROW_TILES; i++) {
      const int tile = i % ROW_TILES, half = i / ROW_TILES, first = unit * 4 + half * 2;
      const unsigned weights[4] = {codes[tile][0].pair(first), codes[tile][1].pair(first), codes[tile][0].pair(first + 1), codes[tile][1].pair(first + 1)};
#pragma unroll
      for (int t = 0; t < TOKEN_TILES; t++)
        mma<BFLOAT>(sums[tile][t], weights, {half ? inputs[t].z : inputs[t].x, half ? inputs[t].w : inputs[t].y});
    }
  }
}

// One token leaves seven of a product's eight columns idle. So each lane of a quad takes a column to itself, and
// sees zeros in the others. That gives it the sum over its own codes, which share a scale and a zero, so these
// can be applied to the sum and not to every weight. The lanes' results are still to be added.
DEVICE void multiply_by_group(Sums& sums, const Stage& stage, const uint4* nothing, int first_row, int step, int lane) {
  const uint4 share = stage.inputs[0][step * (STEP / 8) + lane / 8 * 4 + lane % 4];
  float input_sums[4] = {}, dots[ROW_TILES][4] = {};
  mma<BFLOAT>(input_sums, {ONES, ONES, ONES, ONES}, {share.x, share.y});
  mma<BFLOAT>(input_sums, {ONES, ONES, ONES, ONES}, {share.z, share.w});
  Codes codes[ROW_TILES][2];
#pragma unroll
  for (int i = 0; i < 2 * ROW_TILES; i++) codes[i / 2][i % 2].load(stage, first_row + i * 8 + lane / 4, step * 4 + lane % 4);
  const uint4* own = lane / 4 == lane % 4 * 2 ? &stage.inputs[0][step * (STEP / 8) + lane % 4 * 4] : nothing;
#pragma unroll
  for (int unit = 0; unit < 4; unit++) {
    const uint4 inputs = own[unit];
#pragma unroll
    for (int i = 0; i < 2 * ROW_TILES; i++) {
      const int tile = i % ROW_TILES, half = i / ROW_TILES, first = unit * 4 + half * 2;
      const unsigned weights[4] = {codes[tile][0].raw(first), codes[tile][1].raw(first), codes[tile][0].raw(first + 1), codes[tile][1].raw(first + 1)};
      mma<BFLOAT>(dots[tile], weights, {half ? inputs.z : inputs.x, half ? inputs.w : inputs.y});
    }
  }
#pragma unroll
  for (int i = 0; i < 2 * ROW_TILES; i++) {
    const Codes& row = codes[i / 2][i % 2];
    const float zero = widen<BFLOAT>((MAGIC & 0xffff) + row.zeros[0]);
    sums[i / 2][0][i % 2 * 2] += (dots[i / 2][i % 2 * 2] - zero * input_sums[0]) * widen<BFLOAT>(row.scales[0]);
  }
}

// The expert that owns a tile, where each has as many tiles as its pairs fill. `tile` becomes the expert's own index.
DEVICE int find_expert(const int* counts, int& tile, int lane) {
  for (int first = 0; first < EXPERTS; first += 32) {
    const int own = first + lane < EXPERTS ? (counts[first + lane] + TOKENS - 1) / TOKENS : 0;
    int end = own;
    for (int distance = 1; distance < 32; distance *= 2) {
      const int before = __shfl_sync(ALL_LANES, end, (lane - distance) & 31);
      if (lane >= distance) end += before;
    }
    const int passed = __popc(__ballot_sync(ALL_LANES, end <= tile));
    if (passed < 32) {
      tile -= __shfl_sync(ALL_LANES, end - own, passed);
      return first + passed;
    }
    tile -= __shfl_sync(ALL_LANES, end, 31);
  }
  return EXPERTS;
}

DEVICE float activate(float x) {
  const float inner = ACTIVATION == GELU_TANH ? x * (1.5957691216057308f + 0.07135481627260025f * x * x) : x;
  return x / (1 + fast_exp2(-1.4426950408889634f * inner));
}

// With SPLITS, `out` is float32 [splits, tokens, outputs]. With EXPERTS, see `_grouped_product` in experts.py.
KERNEL(THREADS, BLOCKS_PER_SM)
fused_product(const char* inputs, const char* codes, const char* scales, const char* zeros, const float* row_scales,
              char* out, int tokens, const int* rosters, const int* counts, const float* shares) {
  Memory& memory = *(Memory*)shared_memory;
  const int lane = threadIdx.x % 32, warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
  const int split = blockIdx.x / ROW_BLOCKS % SPLITS, first_column = split * SPLIT_STAGES * DEPTH;
  const int end_column = min(first_column + SPLIT_STAGES * DEPTH, INPUTS);
  int tile = blockIdx.x / (ROW_BLOCKS * SPLITS), count = tokens - tile * TOKENS;
  long long first_row = 0;
  if (EXPERTS) {
    await_inputs();
    const int expert = find_expert(counts, tile, lane);
    if (expert == EXPERTS) return;
    first_row = (long long)expert * STACK * OUTPUTS;
    count = counts[expert] - tile * TOKENS;
    if (threadIdx.x < min(count, TOKENS)) memory.pairs[threadIdx.x] = rosters[expert * tokens + tile * TOKENS + threadIdx.x];
    __syncthreads();
  }
  const Weights weights{codes + first_row * (INPUTS / LANE_CODES * 16), scales + first_row * GROUPS * SCALE_BYTES,
                        zeros + first_row * GROUPS, int(blockIdx.x % ROW_BLOCKS * BLOCK_OUTPUTS)};
  const auto pair_of = [&](int token) { return EXPERTS ? memory.pairs[token] : tile * TOKENS + token; };
  const auto copy_inputs = [&](Stage& stage, unsigned column) {
    for_units<TOKENS, DEPTH / 8>([&](int token, unsigned unit) {
      if (TOKENS > 1 && token >= count) return;  // whatever lies there only reaches sums that nobody reads
      const long long source = pair_of(token) / PAIRS_PER_INPUT;
      copy_async((char*)&stage.inputs[token][Stage::input_place(token, unit)], inputs + (source * INPUTS + unit * 8) * 2 + column * 2,
                 INPUTS % DEPTH == 0 || column + unit * 8 < INPUTS);
    });
  };

  // Fill the ring. The weights do not depend on the kernel before, so they are asked for first.
  for (int stage = 0; stage < STAGES - 1; stage++)
    if (first_column + stage * DEPTH < end_column) weights.copy(memory.ring[stage], first_column + stage * DEPTH);
  if (threadIdx.x < 4) memory.nothing[threadIdx.x] = {};
  if (!EXPERTS) await_inputs();
  for (int stage = 0; stage < STAGES - 1; stage++) {
    if (first_column + stage * DEPTH < end_column) copy_inputs(memory.ring[stage], first_column + stage * DEPTH);
    commit_copies();
  }

  // Multiply each stage as it lands, and refill the one before it.
  const int warp_row = warp % WARPS_DOWN * ROW_TILES * 16, across = warp / WARPS_DOWN;
  Sums sums = {};
#pragma unroll 1
  for (int column = first_column, current = 0; column < end_column; column += DEPTH) {
    await_copies<STAGES - 2>();
    __syncthreads();
    if (const int ahead = column + (STAGES - 1) * DEPTH; ahead < end_column) {
      Stage& stage = memory.ring[current ? current - 1 : STAGES - 1];
      weights.copy(stage, ahead);
      copy_inputs(stage, ahead);
    }
    commit_copies();
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
      const int own = step * WARPS_ACROSS + across;
      if (INPUTS % DEPTH && column + own * STEP >= INPUTS) break;
      if (BY_GROUP) multiply_by_group(sums, memory.ring[current], memory.nothing, warp_row, own, lane);
      else multiply(sums, memory.ring[current], warp_row, own, lane);
    }
    current = current + 1 < STAGES ? current + 1 : 0;
  }

  // The ring is spent. Its memory gathers the warps' sums.
  __syncthreads();
#pragma unroll
  for (int i = 0; i < ROW_TILES * TOKEN_TILES * 4; i++) {
    const int row_tile = i / 4 / TOKEN_TILES, token_tile = i / 4 % TOKEN_TILES, token = token_tile * 8 + lane % 4 * 2 + i % 2;
    float sum = sums[row_tile][token_tile][i % 4];
    for (int distance = 1; BY_GROUP && i % 2 == 0 && distance < 4; distance *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, distance);
    if (token < TOKENS) memory.sums[across][token][warp_row + row_tile * 16 + i / 2 % 2 * 8 + lane / 4] = sum;
  }
  __syncthreads();
  const auto total = [&](int token, int row) {
    float sum = 0;
#pragma unroll
    for (int part = 0; part < WARPS_ACROSS; part++) sum += memory.sums[part][token][row];
    return HAS_ROW_SCALES ? sum * row_scales[first_row + weights.source(row)] : sum;
  };
  for (int cell = threadIdx.x * 2; cell < min(count, TOKENS) * BLOCK_OUTPUTS; cell += THREADS * 2) {
    const int token = cell / BLOCK_OUTPUTS, row = cell % BLOCK_OUTPUTS, pair = pair_of(token);
    if (weights.first_output + row >= OUTPUTS) continue;
    float y[2];
#pragma unroll
    for (int i = 0; i < 2; i++) {
      y[i] = total(token, row + i);
      if (ACTIVATION) y[i] = activate(y[i]) * total(token, BLOCK_OUTPUTS + row + i);
      else if (EXPERTS) y[i] *= shares[pair];
      if (!BFLOAT && SPLITS == 1 && fabsf(y[i]) > 65504) y[i] = copysignf(65504, y[i]);
    }
    const long long target = ((long long)split * tokens + pair) * OUTPUTS + weights.first_output + row;
    if (SPLITS > 1) *(float2*)(out + target * 4) = {y[0], y[1]};
    else *(unsigned*)(out + target * 2) = pack<BFLOAT>(y[0], y[1]);
  }
}

// One token times a matrix of Q2_K, Q3_K or IQ3_S. A byte of these holds so many weights that fused.cu runs out of
// instructions long before bandwidth. So this kernel copies no weight to shared memory, and scales none.
//
// These types keep a run's entries for neighbouring rows together. A lane loads those of four rows straight into
// registers, a step early. A warp's step is 32 rows by 128 columns: two groups of 16 for each lane of a quad.
//
// The tensor cores multiply bare codes. One token leaves seven of a product's eight columns free, so each of a step's
// groups gets its own, with zeros for the other lanes' inputs. The groups' sums then land in the very lanes that hold
// their scales.
//
// It follows bit_fields.cu and outputs.cu. narrow.py supplies the constants in capitals that are not defined there.

constexpr int THREADS = WARPS_DOWN * WARPS_ACROSS * 32;
constexpr int STACK = ACTIVATION ? 2 : 1;  // gates, then their up rows: in the matrix, and in a block
constexpr int ROWS = 32 * WARPS_DOWN, TILE_OUTPUTS = ROWS / STACK, HEIGHT = STACK * OUTPUTS;
constexpr int ROW_BLOCKS = (OUTPUTS + TILE_OUTPUTS - 1) / TILE_OUTPUTS;
constexpr int ROW_STEPS = INPUTS / 128, MOST_STEPS = (ROW_STEPS + SPLITS - 1) / SPLITS;

// An integer code goes into the mantissa of a power of two, its base, in which the code's place is that of the ones.
constexpr int MANTISSA = BFLOAT ? 7 : 10;
constexpr float MIDPOINT = HAS_BLOCK_MINS ? 0 : 2 << HIGH_WIDTH;
DEVICE float base(int place) { return 1 << (MANTISSA - 4 * place); }
DEVICE unsigned base_pair(int place) { return (((BFLOAT ? 127 : 15) + MANTISSA - 4 * place) << MANTISSA) * 0x10001u; }

// An IQ3 weight is a subnormal float, whose last byte is 16 times its magnitude. Inputs in bfloat16 are raised by 2^64,
// or the sums would be subnormal too.
constexpr unsigned RAISE = (127 + 64) * 128 * 0x10001u;

// What a finished sum is multiplied by. Q2_K's scales and mins are read as subnormal float16.
constexpr float UNIT = IQ3 ? (BFLOAT ? 0x1p65f : 0x1p20f) : HAS_BLOCK_MINS ? 0x1p24f : 1;

struct Memory {
  uint4 points[IQ3 ? 256 : 1][2][8];  // by a code's byte and its ninth bit, a copy for each bank
  uint4 inputs[MOST_STEPS * 16];
  float2 starts[IQ3 ? 2 : MOST_STEPS * 4];             // of two groups' sums, which cancel their bases and midpoints
  float2 totals[HAS_BLOCK_MINS ? MOST_STEPS * 4 : 2];  // of two groups' inputs, over -16
  float sums[WARPS_ACROSS][ROWS];
};
static_assert(sizeof(Memory) <= SHARED_BYTES, "narrow.py reserves too little shared memory");

struct Tables { const char *words, *scales, *high_bits, *block_scales, *block_mins; };

// A lane's part of a step: four rows by a unit of 32 columns.
struct Patch {
  unsigned words[2][4], high[4], scales[2], block_scales[2], block_mins[2];

  __device__ __forceinline__ void load(const Tables& tables, unsigned row, unsigned unit) {
    const unsigned entry = unit * HEIGHT + row, first = unit * (2 * HEIGHT) + row, block = unit / (BLOCK / 32) * HEIGHT + row;
#pragma unroll
    for (int i = 0; i < 2; i++) {
      stream<4>(words[i], tables.words + first * 4ull + i * 4 * HEIGHT);
      if (!IQ3) stream<1>(scales + i, tables.scales + first + i * HEIGHT);
    }
    if (IQ3) stream<2>(scales, tables.scales + entry * 2ull);
    if (HIGH_WIDTH) stream<4>(high, tables.high_bits + entry * 4ull);
    stream<2>(block_scales, tables.block_scales + block * 2ull);
    if (HAS_BLOCK_MINS) stream<2>(block_mins, tables.block_mins + block * 2ull);
  }

  // The magnitudes of a row's i-th four weights. The product moves three ninth bits to the tops of bytes, which also
  // get the lane's bank. One of those under the code's byte is the address.
  __device__ __forceinline__ unsigned point(int row, int i, const Memory& memory, unsigned banks) const {
    const unsigned ninth_bits = __byte_perm(scales[row / 2], 0, 0x4441 + row % 2 * 2);
    const unsigned low_bytes = mask_into(ninth_bits * (0x804020 >> i / 3 * 3), 0x808080, banks);
    return *(const unsigned*)((const char*)memory.points + __byte_perm(words[i / 4][row], low_bytes, 0x7706 - i % 3 + i % 4 * 16));
  }

  // A row's weights 2i and 2i + 1, without their scales.
  __device__ __forceinline__ unsigned pair(int row, int i, const Memory& memory, unsigned banks) const {
    if (IQ3) return signed_pair(point(row, i / 2, memory, banks), high[row], i);
    const unsigned own[2] = {words[0][row], words[1][row]};
    const Fields codes = fields_of<2>(own, high + row, i);
    return mask_into(codes.bits, codes.mask, base_pair(codes.place));
  }

  // Adds to a row's sum what the sums of its two groups are worth.
  __device__ __forceinline__ void add(float& sum, int row, float2 by_group, float2 totals) const {
    const auto block = [&](const unsigned (&table)[2]) { return widen<false>(table[row / 2] >> row % 2 * 16); };
    if (IQ3) {
      sum += block(block_scales) * (scales[row / 2] >> row % 2 * 16 & 255) * (by_group.x + by_group.y);
    } else if (HAS_BLOCK_MINS) {
      const auto nibble = [&](int group, unsigned mask) { return widen<false>(mask_into(scales[group] >> row % 2 * 8, mask, 0) >> row / 2 * 16); };
      sum += block(block_scales) * (nibble(0, 0x000f000f) * by_group.x + nibble(1, 0x000f000f) * by_group.y);
      sum += block(block_mins) * (nibble(0, 0x00f000f0) * totals.x + nibble(1, 0x00f000f0) * totals.y);
    } else {
      sum += block(block_scales) * ((signed char)(scales[0] >> 8 * row) * by_group.x + (signed char)(scales[1] >> 8 * row) * by_group.y);
    }
  }
};

DEVICE void copy_points(Memory& memory, const unsigned* codebook) {
#pragma unroll 1
  for (unsigned code = threadIdx.x; code < 512; code += THREADS) {
    const unsigned point = codebook[code] * 16;
#pragma unroll
    for (int i = 0; i < 8; i++) memory.points[code % 256][code / 256][i ^ code % 8] = {point, point, point, point};
  }
}

DEVICE void copy_inputs(Memory& memory, const uint4* inputs, int groups) {
#pragma unroll 1
  for (int group = threadIdx.x; group < groups; group += THREADS) {
    const uint4 halves[2] = {__ldcg(inputs + 2 * group), __ldcg(inputs + 2 * group + 1)};
    float by_place[2] = {};
#pragma unroll
    for (int half = 0; half < 2; half++) {
      unsigned pairs[4] = {halves[half].x, halves[half].y, halves[half].z, halves[half].w};
#pragma unroll
      for (int i = 0; i < 4; i++) {
        by_place[i % 2] += widen<BFLOAT>(pairs[i]) + widen<BFLOAT>(pairs[i] >> 16);
        if (IQ3 && BFLOAT) pairs[i] = fma_pairs<true>(pairs[i], RAISE, 0);
      }
      memory.inputs[2 * group + half] = {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
    if (!IQ3) ((float*)memory.starts)[group] = -by_place[0] * (base(0) + MIDPOINT) - by_place[1] * (base(1) + MIDPOINT);
    if (HAS_BLOCK_MINS) ((float*)memory.totals)[group] = (by_place[0] + by_place[1]) / -16;
  }
}

// `inputs` are the lane's part of the right operand: one group's 16, or zeros.
DEVICE void multiply(float (&sums)[4], const Patch& patch, const uint4 (&inputs)[2], const Memory& memory, int unit, int lane) {
  const float2 start = IQ3 ? float2{} : memory.starts[unit], totals = HAS_BLOCK_MINS ? memory.totals[unit] : float2{};
#pragma unroll
  for (int row = 0; row < 4; row += 2) {
    float by_group[2][4] = {{start.x, start.y, start.x, start.y}, {start.x, start.y, start.x, start.y}};
#pragma unroll
    for (int product = 0; product < 8; product++) {
      const int group = product % 2, k = product / 2;
      unsigned weights[4];
#pragma unroll
      for (int i = 0; i < 4; i++) weights[i] = patch.pair(row + i % 2, 8 * group + 2 * k + i / 2, memory, lane * 0x040404);
      const uint4& x = inputs[k / 2];
      mma<BFLOAT>(by_group[group], weights, {k % 2 ? x.z : x.x, k % 2 ? x.w : x.y});
    }
#pragma unroll
    for (int i = 0; i < 2; i++) patch.add(sums[row + i], row + i, {by_group[0][2 * i], by_group[1][2 * i + 1]}, totals);
  }
}

// With several SPLITS, `out` is float32 [SPLITS, OUTPUTS].
KERNEL_WITH_REGISTERS(REGISTERS)
narrow_product(const uint4* inputs, Tables tables, const unsigned* codebook, char* out) {
  Memory& memory = *(Memory*)shared_memory;
  const int lane = threadIdx.x % 32, warp = uniform(threadIdx.x / 32), across = warp / WARPS_DOWN;
  const int split = blockIdx.x / ROW_BLOCKS, first_output = blockIdx.x % ROW_BLOCKS * TILE_OUTPUTS;
  const int first_step = split * ROW_STEPS / SPLITS, steps = (split + 1) * ROW_STEPS / SPLITS - first_step;
  const int own_row = warp % WARPS_DOWN * 32 + lane / 4 * 4;
  const int source = own_row / TILE_OUTPUTS * OUTPUTS + min(first_output + own_row % TILE_OUTPUTS, OUTPUTS - 4);
  const auto load = [&](Patch& patch, int step) {
    if (step < steps) patch.load(tables, source, (first_step + step) * 4 + lane % 4);
  };

  // The weights do not depend on the kernel before, so they are asked for while it still runs.
  Patch next;
  load(next, across);
  if (IQ3) copy_points(memory, codebook);
  await_inputs();
  copy_inputs(memory, inputs + first_step * 16, steps * 8);
  __syncthreads();

  float sums[4] = {};
  uint4 own_inputs[2] = {};
#pragma unroll 1
  for (int step = across; step < steps; step += WARPS_ACROSS) {
    const Patch patch = next;
    load(next, step + WARPS_ACROSS);
    if (lane / 8 == lane % 4)
      for (int half = 0; half < 2; half++) own_inputs[half] = memory.inputs[(step * 8 + lane / 4) * 2 + half];
    multiply(sums, patch, own_inputs, memory, step * 4 + lane % 4, lane);
  }

#pragma unroll
  for (int i = 0; i < 4; i++) {
    for (int distance = 1; distance < 4; distance *= 2) sums[i] += __shfl_xor_sync(ALL_LANES, sums[i], distance);
    if (lane % 4 == 0) memory.sums[across][own_row + i] = sums[i];
  }
  __syncthreads();
  const auto total = [&](int row) {
    float sum = 0;
#pragma unroll
    for (int part = 0; part < WARPS_ACROSS; part++) sum += memory.sums[part][row];
    return sum * UNIT;
  };
  const int row = threadIdx.x * 2, target = split * OUTPUTS + first_output + row;
  if (row >= min(TILE_OUTPUTS, OUTPUTS - first_output)) return;
  float y[2];
#pragma unroll
  for (int i = 0; i < 2; i++) y[i] = ACTIVATION ? activate(total(row + i)) * total(TILE_OUTPUTS + row + i) : total(row + i);
  if (SPLITS > 1) *(float2*)(out + target * 4) = {y[0], y[1]};
  else *(unsigned*)(out + target * 2) = narrow(y[0], y[1]);
}

// A small int8 matrix times one row of activations: what a lone request's drafter is made of.
//
// As in matvec.py, a warp asks for all of its weights before the previous kernel has finished. It holds 512 columns of
// PAIRS pairs of rows, and each lane 16 of those columns, with their inputs. The tensor cores see a pair as 16 short
// rows, one for each quad of lanes and row, and the quads' inputs as 8 columns. So the wanted sums lie on a diagonal.
//
// It follows outputs.cu. byte_matvec.py supplies the constants in capitals that are not defined there.

constexpr int THREADS = WARPS_ACROSS * WARPS_DOWN * 32, BLOCK_PAIRS = WARPS_DOWN * PAIRS;
constexpr float UNIT = BFLOAT ? float(1ll << 33) : 1;

static_assert(BLOCK_PAIRS % 4 == 0 && BLOCK_PAIRS * 8 <= THREADS, "a warp adds up four pairs' sums");

// A pair is a gate and its up row, or else a row from each half of the matrix.
constexpr int HALF = ACTIVATION ? OUTPUTS : OUTPUTS / 2;

// Two codes less their midpoint, over UNIT. weights.cu explains the method.
DEVICE unsigned widened(unsigned word, int half) {
  const unsigned codes = __byte_perm(word, BFLOAT ? 0 : 0x6400, half ? 0x5352 : 0x5150);
  return BFLOAT ? fma_pairs<true>(codes, 0x71807180, 0xb280b280) : fma_pairs<false>(codes, 0x3c003c00, 0xe480e480);
}

KERNEL(THREADS, BLOCKS_PER_SM)
byte_matvec(const uint4* inputs, const uint4* codes, const float* row_scales, unsigned short* out) {
  float2(&parts)[BLOCK_PAIRS][WARPS_ACROSS * 8] = *(float2(*)[BLOCK_PAIRS][WARPS_ACROSS * 8])shared_memory;
  const int lane = threadIdx.x % 32, across = threadIdx.x / 32 % WARPS_ACROSS, down = threadIdx.x / 32 / WARPS_ACROSS;
  const int unit = across * 32 + lane, first = blockIdx.x * BLOCK_PAIRS;
  const bool real = INPUTS % 512 == 0 || unit < INPUTS / 16;

  uint4 weights[PAIRS][2];
#pragma unroll
  for (int i = 0; i < 2 * PAIRS; i++)
    weights[i / 2][i % 2] = real ? __ldcs(codes + (first + down * PAIRS + i / 2 + i % 2 * HALF) * (INPUTS / 16) + unit) : uint4{};
  const int own = threadIdx.x / 8 % BLOCK_PAIRS;  // the pair that this lane helps to add up
  const float scales[2] = {row_scales[first + own], row_scales[first + own + HALF]};
  await_inputs();

  const uint4 x[2] = {real ? inputs[2 * unit] : uint4{}, real ? inputs[2 * unit + 1] : uint4{}};
#pragma unroll
  for (int pair = 0; pair < PAIRS; pair++) {
    float sums[4] = {};
#pragma unroll
    for (int word = 0; word < 4; word++) {
      const unsigned upper = (&weights[pair][0].x)[word], lower = (&weights[pair][1].x)[word];
      const unsigned* two = &x[word / 2].x + word % 2 * 2;
      mma<BFLOAT>(sums, {widened(upper, 0), widened(lower, 0), widened(upper, 1), widened(lower, 1)}, {two[0], two[1]});
    }
    const int quad = lane / 4;
    if (lane % 4 == quad / 2)
      parts[down * PAIRS + pair][across * 8 + quad] = quad % 2 ? float2{sums[1], sums[3]} : float2{sums[0], sums[2]};
  }
  __syncthreads();

  if (threadIdx.x >= BLOCK_PAIRS * 8) return;
  float y[2] = {};
#pragma unroll
  for (int warp = 0; warp < WARPS_ACROSS; warp++) {
    const float2 part = parts[own][warp * 8 + lane % 8];
    y[0] += part.x, y[1] += part.y;
  }
#pragma unroll
  for (int i = 0; i < 2; i++) {
    for (int distance = 1; distance < 8; distance *= 2) y[i] += __shfl_xor_sync(ALL_LANES, y[i], distance);
    y[i] *= UNIT * scales[i];
  }
  if (lane % 8) return;
  const unsigned results = narrow(ACTIVATION ? activate(y[0]) * y[1] : y[0], y[1]);
  out[first + own] = results;
  if (!ACTIVATION) out[first + own + HALF] = results >> 16;
}

// Some tokens times 16 ranks of one adapter's `a`, over one term's columns. Each warp takes STEPS of 32 columns.
//
// A sum does not care about the order of its terms, so a lane hands 16 bytes of a row to the tensor cores just as
// they lie in memory. tiles.py supplies the constants.

constexpr int THREADS = 32 * WARPS, TOKENS = 16 * TOKEN_TILES, RANK_TILES = STACKED / 16;

KERNEL(THREADS, 1)
shrink(const unsigned short* x, const unsigned short* a, const int* adapters, float* out, int tokens) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int first_rank = blockIdx.x % RANK_TILES * 16, term = blockIdx.x / RANK_TILES % TERMS;
  const int first_token = blockIdx.x / RANK_TILES / TERMS * TOKENS;
  const int first_column = (term * WARPS + warp) * STEPS * 32 + lane % 4 * 8;
  const auto load = [&](const unsigned short* matrix, long long row, int step, bool real) {
    const int column = first_column + step * 32;
    return real && column < INPUTS ? *(const uint4*)(matrix + row * INPUTS + column) : uint4{};
  };

  bool own[2 * TOKEN_TILES], wanted = false;
#pragma unroll
  for (int i = 0; i < 2 * TOKEN_TILES; i++) {
    const int token = first_token + i * 8 + lane / 4;
    own[i] = (token < tokens ? adapters[token] : -1) == first_rank / RANK % PLACES;
    wanted |= own[i];
  }
  wanted = __any_sync(0xffffffff, wanted);
  uint4 weights[STEPS][2];
#pragma unroll
  for (int i = 0; i < 2 * STEPS; i++) weights[i / 2][i % 2] = load(a, first_rank + i % 2 * 8 + lane / 4, i / 2, wanted);
  await_inputs();
  if (!wanted) return;

  uint4 inputs[STEPS][2 * TOKEN_TILES];
#pragma unroll
  for (int i = 0; i < 2 * TOKEN_TILES; i++)
#pragma unroll
    for (int step = 0; step < STEPS; step++) inputs[step][i] = load(x, first_token + i * 8 + lane / 4, step, own[i]);
  auto& by_warp = *(float(*)[WARPS][TOKENS][16])shared_memory;
#pragma unroll
  for (int i = 0; i < 2 * TOKEN_TILES; i++) {
    const int tile = i / 2, half = i % 2;
    float sums[4] = {};
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
      const uint4 upper = inputs[step][2 * tile], lower = inputs[step][2 * tile + 1], ranks = weights[step][half];
      mma<BFLOAT>(sums, {upper.x, lower.x, upper.y, lower.y}, {ranks.x, ranks.y});
      mma<BFLOAT>(sums, {upper.z, lower.z, upper.w, lower.w}, {ranks.z, ranks.w});
    }
#pragma unroll
    for (int j = 0; j < 2; j++)
      *(float2*)&by_warp[warp][tile * 16 + j * 8 + lane / 4][half * 8 + lane % 4 * 2] = {sums[2 * j], sums[2 * j + 1]};
  }

  __syncthreads();
  for (int cell = threadIdx.x; cell < min(TOKENS, tokens - first_token) * 16; cell += THREADS) {
    float sum = 0;
#pragma unroll
    for (int other = 0; other < WARPS; other++) sum += by_warp[other][cell / 16][cell % 16];
    out[(term * tokens + first_token + cell / 16) * STACKED + first_rank + cell % 16] = sum;
  }
}

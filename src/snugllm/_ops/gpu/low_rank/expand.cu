// Adds `shrunk @ b` to the base model's product, and then applies any activation. A warp takes 32 columns.
//
// A *piece* is 16 ranks of one place. A lane holds ranks 4 * (lane % 4) onwards of both operands, and columns
// 4 * (lane / 4) onwards of `b`, one for each of four products. That leaves it with eight neighbouring outputs.
//
// With two SIDES, the outputs are a gate half and an up half. It follows outputs.cu. tiles.py supplies the constants.

constexpr int THREADS = 32 * WARPS, TOKENS = 16 * TOKEN_TILES, COLUMNS = 32 * WARPS;
constexpr int WIDTH = WIDTH_0 + WIDTH_1 + WIDTH_2;
constexpr int BLOCKS_0 = (WIDTH_0 + COLUMNS - 1) / COLUMNS, BLOCKS_1 = (WIDTH_1 + COLUMNS - 1) / COLUMNS;
constexpr int BLOCKS = BLOCKS_0 + BLOCKS_1 + (WIDTH_2 + COLUMNS - 1) / COLUMNS;
constexpr int DEEP = RANK / 16, PIECES = PLACES * DEEP, HELD = PIECES < 4 ? PIECES : 4;
constexpr int CELLS = SIDES * TOKENS * RANK / 4, OWN_CELLS = (CELLS + THREADS - 1) / THREADS;

struct alignas(8) Four { unsigned x, y; };  // 16-bit floats
using Piece = Four[SIDES][4];
using Sums = float[SIDES][4][4];

// Four ranks of one token's `shrunk`.
DEVICE Four sum_terms(const char* shrunk, long long first, long long term_stride) {
  if (!WIDE_TERMS) return *(const Four*)(shrunk + first * 2);
  float4 sum = {};
#pragma unroll
  for (int term = 0; term < TERMS; term++) {
    const float4 part = *(const float4*)(shrunk + (first + term * term_stride) * 4);
    sum.x += part.x, sum.y += part.y, sum.z += part.z, sum.w += part.w;
  }
  return {narrow(sum.x, sum.y), narrow(sum.z, sum.w)};
}

DEVICE void multiply(float (&sums)[4][4], Four upper, Four lower, const Four (&ranks)[4]) {
#pragma unroll
  for (int j = 0; j < 4; j++) {
    const auto pair = [&](Four first, Four second) {
      return __byte_perm(j < 2 ? first.x : first.y, j < 2 ? second.x : second.y, j % 2 ? 0x7632 : 0x5410);
    };
    mma<BFLOAT>(sums[j], {upper.x, lower.x, upper.y, lower.y}, {pair(ranks[0], ranks[1]), pair(ranks[2], ranks[3])});
  }
}

// Eight outputs of the upper or the lower `half` of a tile's tokens.
DEVICE uint4 finish(const Sums& sums, int half, uint4 base, uint4 up) {
  const unsigned bases[4] = {base.x, base.y, base.z, base.w}, ups[4] = {up.x, up.y, up.z, up.w};
  float y[8];
#pragma unroll
  for (int i = 0; i < 8; i++) {
    y[i] = widen<BFLOAT>(bases[i / 2] >> i % 2 * 16) + sums[0][i % 4][2 * half + i / 4];
    const float factor = widen<BFLOAT>(ups[i / 2] >> i % 2 * 16);
    if (ACTIVATION) y[i] = activate(y[i]) * (SIDES == 2 ? factor + sums[SIDES - 1][i % 4][2 * half + i / 4] : factor);
  }
  return {narrow(y[0], y[1]), narrow(y[2], y[3]), narrow(y[4], y[5]), narrow(y[6], y[7])};
}

KERNEL(THREADS, 1)
expand(const unsigned short* base, int base_stride, const char* shrunk, int shrunk_stride, const unsigned short* b,
       const int* adapters, const unsigned short* gated, int gated_stride, unsigned short* out, int tokens) {
  const int lane = threadIdx.x % 32, block = blockIdx.x % BLOCKS, first_token = blockIdx.x / BLOCKS * TOKENS;
  const int module = (block >= BLOCKS_0) + (block >= BLOCKS_0 + BLOCKS_1);
  const int end = module == 0 ? WIDTH_0 : module == 1 ? WIDTH_0 + WIDTH_1 : WIDTH;
  const int padding = (module > 0) * (BLOCKS_0 * COLUMNS - WIDTH_0) + (module > 1) * (BLOCKS_1 * COLUMNS - WIDTH_1);
  const int first_column = block * COLUMNS - padding + threadIdx.x / 32 * 32, column = first_column + lane % 4 * 8;
  const auto place_of = [&](int token) { return first_token + token < tokens ? adapters[first_token + token] : -1; };

  int own[2 * TOKEN_TILES], cell_places[OWN_CELLS];
#pragma unroll
  for (int i = 0; i < 2 * TOKEN_TILES; i++) own[i] = place_of(i * 8 + lane / 4);
#pragma unroll
  for (int i = 0; i < OWN_CELLS; i++) cell_places[i] = place_of((i * THREADS + threadIdx.x) / (RANK / 4) % TOKENS);
  const auto is_wanted = [&](int piece) {
    bool wanted = false;
#pragma unroll
    for (int i = 0; i < 2 * TOKEN_TILES; i++) wanted |= own[i] == piece / DEEP;
    return __any_sync(ALL_LANES, wanted);
  };
  const auto load = [&](Piece& factors, int piece) {
    const bool real = is_wanted(piece) && first_column + lane / 4 * 4 < end;
    const unsigned short* start = b + (piece * 16ll + lane % 4 * 4) * (SIDES * WIDTH) + first_column + lane / 4 * 4;
#pragma unroll
    for (int i = 0; i < 4 * SIDES; i++)
      factors[i % SIDES][i / SIDES] = real ? *(const Four*)(start + i * WIDTH) : Four{};
  };
  Piece held[HELD];
#pragma unroll
  for (int piece = 0; piece < HELD; piece++) load(held[piece], piece);
  await_inputs();

  uint4 bases[2 * TOKEN_TILES] = {}, ups[2 * TOKEN_TILES] = {};
#pragma unroll
  for (int i = 0; i < 2 * TOKEN_TILES; i++) {
    const long long token = first_token + i * 8 + lane / 4;
    if (token >= tokens || column >= end) continue;
    bases[i] = *(const uint4*)(base + token * base_stride + column);
    if (SIDES == 2) ups[i] = *(const uint4*)(base + token * base_stride + WIDTH + column);
    else if (ACTIVATION) ups[i] = *(const uint4*)(gated + token * gated_stride + column);
  }

  // The block sums each token's own terms once, for all its warps. Nobody reads the sums of a token with no adapter.
  Four* cells = (Four*)shared_memory;  // [SIDES][TOKENS][RANK / 4]
#pragma unroll
  for (int i = 0; i < OWN_CELLS; i++) {
    const int cell = i * THREADS + threadIdx.x, row = cell / (RANK / 4);
    if (CELLS % THREADS && cell >= CELLS) continue;
    const int ranks = ((row < TOKENS ? module : UP_MODULE) * PLACES + max(cell_places[i], 0)) * RANK + cell % (RANK / 4) * 4;
    const long long token = min(first_token + row % TOKENS, tokens - 1);
    cells[cell] = sum_terms(shrunk, token * shrunk_stride + ranks, (long long)tokens * shrunk_stride);
  }
  __syncthreads();

  Sums sums[TOKEN_TILES] = {};
  const auto add = [&](const Piece& factors, int piece) {
#pragma unroll
    for (int i = 0; i < TOKEN_TILES * SIDES; i++) {
      const int tile = i / SIDES, side = i % SIDES;
      const Four* upper = cells + (side * TOKENS + tile * 16 + lane / 4) * (RANK / 4) + piece % DEEP * 4 + lane % 4;
      multiply(sums[tile][side], own[2 * tile] == piece / DEEP ? upper[0] : Four{},
               own[2 * tile + 1] == piece / DEEP ? upper[2 * RANK] : Four{}, factors[side]);
    }
  };
#pragma unroll
  for (int piece = 0; piece < HELD; piece++) add(held[piece], piece);
#pragma unroll 1
  for (int piece = HELD; piece < PIECES; piece++)
    if (is_wanted(piece)) load(held[0], piece), add(held[0], piece);

#pragma unroll
  for (int i = 0; i < 2 * TOKEN_TILES; i++) {
    const long long token = first_token + i * 8 + lane / 4;
    if (token < tokens && column < end) *(uint4*)(out + token * WIDTH + column) = finish(sums[i / 2], i % 2, bases[i], ups[i]);
  }
}

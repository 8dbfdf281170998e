// A few tokens times a matrix, at the speed of memory.
//
// A block streams its rows of the matrix and the tokens' inputs through a ring of shared memory. Each lane unpacks
// 16 bytes of a row at a time, and hands them to the tensor cores with the rows on the long side. A sum does not
// care about the order of its terms, so the lane just reads the inputs that match its codes.
//
//                      DEPTH columns: one stage of the ring
//              |  STEP  |  STEP  |  STEP  |  STEP  |  ...     a STEP is 64 bytes of a row, 16 for each lane of a quad
//   ROW_TILES  | warp 0 | warp 2 | warp 0 | warp 2 |
//    x 16 rows |        |        |        |        |          WARPS_DOWN = WARPS_ACROSS = STEPS = 2 here
//              | warp 1 | warp 3 | warp 1 | warp 3 |
//
// The warps across add their sums in shared memory. Several blocks may share a row: splits.py adds theirs.
//
// It follows weights.cu and outputs.cu. fused.py supplies the constants in capitals that are not defined there.

constexpr int THREADS = WARPS_DOWN * WARPS_ACROSS * 32;
constexpr int TOKEN_TILES = (TOKENS + 7) / 8;
constexpr int ROW_STAGES = (INPUTS + DEPTH - 1) / DEPTH;

static_assert(ROWS == WARPS_DOWN * ROW_TILES * 16 && DEPTH == WARPS_ACROSS * STEPS * STEP && COPIERS == THREADS);
static_assert(TOKENS == 1 || TOKENS % 8 == 0, "tokens lie on the short side of an m16n8k16 product");
static_assert(DEPTH % 64 == 0, "`input_place` moves units within 128 bytes");
static_assert(STAGES >= 2, "one stage is multiplied while another is filled");

struct Stage {
  WeightTile weights;
  uint4 inputs[TOKENS][DEPTH / 8];

  // Two quads read together, each from its own token. This gives every lane its own banks.
  DEVICE unsigned input_place(unsigned token, unsigned unit) {
    return unit ^ (LANE_CODES == 32 ? unit / 8 % 2 + token % 2 * 2 : LANE_CODES == 16 ? token % 2 : token % 2 * 4);
  }
};

struct Memory {
  union {
    Stage ring[STAGES];
    float sums[WARPS_ACROSS][TOKENS][ROWS + 4];
  };
  int pairs[TOKENS];
};
static_assert(sizeof(Memory) <= SHARED_BYTES, "fused.py reserves too little shared memory");

using Sums = float[ROW_TILES][TOKEN_TILES][4];

DEVICE void multiply(Sums& sums, const Stage& stage, int first_row, int step, int lane) {
  const int own_unit = step * 4 + lane % 4, token = TOKENS == 1 ? 0 : lane / 4;
  Codes codes[ROW_TILES][2];
#pragma unroll
  for (int i = 0; i < 2 * ROW_TILES; i++) codes[i / 2][i % 2].load(stage.weights, first_row + i * 8 + lane / 4, own_unit);
#pragma unroll
  for (int eighth = 0; eighth < LANE_CODES / 8; eighth++) {
    uint4 inputs[TOKEN_TILES];
#pragma unroll
    for (int t = 0; t < TOKEN_TILES; t++)
      inputs[t] = stage.inputs[t * 8 + token][Stage::input_place(token, own_unit * (LANE_CODES / 8) + eighth)];
#pragma unroll
    for (int i = 0; i < 2 * ROW_TILES; i++) {
      const int tile = i % ROW_TILES, half = i / ROW_TILES;
      unsigned weights[4];
      unpack(weights, codes[tile], eighth * 2 + half);
#pragma unroll
      for (int t = 0; t < TOKEN_TILES; t++)
        mma<BFLOAT>(sums[tile][t], weights, {half ? inputs[t].z : inputs[t].x, half ? inputs[t].w : inputs[t].y});
    }
  }
}

// An expert, and how many of its pairs a block takes. With none, the block has nothing to do.
struct Share { int expert, count; };

// Each expert has as many tiles as the pairs on its roster fill.
DEVICE Share share_by_roster(int* pairs, const int* rosters, const int* counts, int tokens, int tile, int lane) {
  for (int first = 0; first < EXPERTS; first += 32) {
    const int count = first + lane < EXPERTS ? counts[first + lane] : 0;
    const int tiles = (count + TOKENS - 1) / TOKENS, end = running_sum(tiles, lane);
    const int passed = __popc(__ballot_sync(ALL_LANES, end <= tile));
    if (passed < 32) {
      const int skipped = (tile - __shfl_sync(ALL_LANES, end - tiles, passed)) * TOKENS;
      const Share share{first + passed, min(__shfl_sync(ALL_LANES, count, passed) - skipped, TOKENS)};
      if (threadIdx.x < share.count) pairs[threadIdx.x] = rosters[share.expert * tokens + skipped + threadIdx.x];
      return share;
    }
    tile -= __shfl_sync(ALL_LANES, end, 31);
  }
  return {};
}

// With at most TOKENS tokens, no roster is needed. Each pair has a tile, and an expert's first pair takes them all.
DEVICE Share share_by_choice(int* pairs, const int* chosen, int count, int tile, int lane) {
  Share share{chosen[tile], 0};
  if (unsigned(share.expert) >= EXPERTS) return {};  // as on no roster
  for (int first = 0; first < count; first += 32) {
    const int pair = first + lane;
    const bool same = pair < count && chosen[pair] == share.expert;
    if (__any_sync(ALL_LANES, same && pair < tile)) return {};
    const unsigned found = __ballot_sync(ALL_LANES, same);
    if (same && threadIdx.x < 32) pairs[share.count + __popc(found & ((1u << lane) - 1))] = pair;
    share.count += __popc(found);
  }
  return share;
}

// With several splits, `out` is float32 [splits, tokens, outputs]. With EXPERTS, it has a row for each pair, and
// `rosters` holds the routes' choices if there are no `counts`.
KERNEL_WITH_REGISTERS(REGISTERS)
fused_product(const char* inputs, Tables tables, char* out, int tokens, int splits, const int* rosters,
              const int* counts, const float* shares) {
  Memory& memory = *(Memory*)shared_memory;
  const int lane = threadIdx.x % 32, warp = uniform(threadIdx.x / 32);
  if (EXPERTS || ACTIVATION) splits = 1;
  const int split = blockIdx.x / ROW_BLOCKS % splits, tile = blockIdx.x / ROW_BLOCKS / splits;
  const int first_column = split * ROW_STAGES / splits * DEPTH;
  const int end_column = min((split + 1) * ROW_STAGES / splits * DEPTH, INPUTS);

  Share share{0, min(tokens - tile * TOKENS, TOKENS)};
  if (EXPERTS) {
    await_inputs();
    share = counts ? share_by_roster(memory.pairs, rosters, counts, tokens, tile, lane)
                   : share_by_choice(memory.pairs, rosters, gridDim.x / ROW_BLOCKS, tile, lane);
    if (share.count == 0) return;
  }
  const Weights weights(tables, share.expert, blockIdx.x % ROW_BLOCKS);
  const auto pair_of = [&](int token) { return EXPERTS ? memory.pairs[token] : tile * TOKENS + token; };
  const auto copy_inputs = [&](Stage& stage, unsigned column) {
    for_units<TOKENS, DEPTH / 8>([&](int pass, int token, unsigned unit) {
      if (TOKENS > 1 && pass + token >= share.count) return;  // whatever lies there only reaches sums that nobody reads
      const long long source = pair_of(EXPERTS ? pass + token : token) / PAIRS_PER_INPUT;
      const char* own = inputs + (source * INPUTS + unit * 8) * 2 + column * 2;
      uint4* target = stage.inputs[token] + Stage::input_place(pass % 2 + token, unit);
      copy_async((char*)(target + pass * (DEPTH / 8)), own + (EXPERTS ? 0 : pass * INPUTS * 2), INPUTS % DEPTH == 0 || column + unit * 8 < INPUTS);
    });
  };

  // Fill the ring. The weights do not depend on the kernel before, so they are asked for while it still runs.
  for (int stage = 0; stage < STAGES - 1; stage++)
    if (first_column + stage * DEPTH < end_column) weights.copy(memory.ring[stage].weights, first_column + stage * DEPTH);
  if (EXPERTS) __syncthreads();
  else await_inputs();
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
      weights.copy(stage.weights, ahead);
      copy_inputs(stage, ahead);
    }
    commit_copies();
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
      const int own = step * WARPS_ACROSS + across;
      if (INPUTS % DEPTH && column + own * STEP >= INPUTS) break;
      multiply(sums, memory.ring[current], warp_row, own, lane);
    }
    current = current + 1 < STAGES ? current + 1 : 0;
  }

  // The ring is spent. Its memory gathers the warps' sums.
  __syncthreads();
#pragma unroll
  for (int i = 0; i < ROW_TILES * TOKEN_TILES * 4; i++) {
    const int row_tile = i / 4 / TOKEN_TILES, token_tile = i / 4 % TOKEN_TILES;
    const int token = token_tile * 8 + lane % 4 * 2 + i % 2, row = warp_row + row_tile * 16 + i / 2 % 2 * 8 + lane / 4;
    if (token < TOKENS) memory.sums[across][token][row] = sums[row_tile][token_tile][i % 4];
  }
  __syncthreads();
  const auto total = [&](int token, int row) {
    float sum = 0;
#pragma unroll
    for (int part = 0; part < WARPS_ACROSS; part++) sum += memory.sums[part][token][row];
    return sum * weights.row_scale(row);
  };
  for (int cell = threadIdx.x * 2; cell < share.count * TILE_OUTPUTS; cell += THREADS * 2) {
    const int token = cell / TILE_OUTPUTS, row = cell % TILE_OUTPUTS, pair = pair_of(token);
    if (!weights.has(row)) continue;
    float y[2];
#pragma unroll
    for (int i = 0; i < 2; i++) {
      y[i] = total(token, row + i);
      if (ACTIVATION) y[i] = activate(y[i]) * total(token, TILE_OUTPUTS + row + i);
      else if (EXPERTS) y[i] *= shares[pair];
    }
    const long long target = ((long long)split * tokens + pair) * OUTPUTS + weights.first_output + row;
    if (splits > 1) *(float2*)(out + target * 4) = {y[0], y[1]};
    else *(unsigned*)(out + target * 2) = narrow(y[0], y[1]);
  }
}

// Up to 8 tokens times a large matrix of 4-bit integers, on Hopper, whose memory outruns fused.cu's unpacking.
//
// Here no weight is ever scaled. Each product on the tensor cores stays within one group of 32 columns, takes the bare
// codes, and the group's scale goes on its sums: 4 multiplications for a lane's 16 weights.
//
//   one warp         copies ROWS x DEPTH weights into a stage, with the TMA      waits for `empty`
//   one warp         copies the stage's inputs                                   waits for `empty`
//   all the others   multiply, each ROW_TILES x 16 rows by 64 of its columns     wait for `landed` and `ready`
//
// A multiprocessor has one block, whose ring takes all its shared memory. So while the small kernels before this one
// run, the ring fills with several microseconds' worth of weights.
//
// It follows outputs.cu. scaled_sums.py supplies the constants in capitals that are not defined there.

constexpr int TEAM = DEPTH / 64;  // the warps across a stage. Teams take the stages in turn
constexpr int WARPS_ACROSS = TEAMS * TEAM, WARPS = WARPS_DOWN * WARPS_ACROSS;
constexpr int ROWS = WARPS_DOWN * ROW_TILES * 16;
constexpr int ROW_STAGES = INPUTS / DEPTH;

// A lane has rows in both halves of the block. With an activation, those are gates and their up rows.
constexpr int HALF = ROWS / 2, STACK = ACTIVATION ? 2 : 1, TILE_OUTPUTS = ROWS / STACK;

static_assert(INPUTS % DEPTH == 0 && DEPTH == 256, "codes lie in swizzled rows of 128 bytes");
static_assert(TOKENS == 8 && GROUP == 32, "a group is two m16n8k16 products");
static_assert(STAGES % TEAMS == 0, "a team must see every phase of its barriers");

struct alignas(1024) Stage {
  uint4 codes[ROWS][DEPTH / GROUP];
  unsigned short scales[STACK][DEPTH / GROUP][TILE_OUTPUTS];
  uint4 inputs[TOKENS][DEPTH / 8];

  // Two quads read together, each from its own token. This gives each its own half of the banks.
  DEVICE unsigned input_place(unsigned token, unsigned unit) { return unit ^ token % 2 * 4; }
};

struct Memory {
  union {
    Stage ring[STAGES];
    float sums[WARPS_ACROSS][TOKENS][ROWS + 4];
  };
  Barrier landed[STAGES][STACK], ready[STAGES], empty[STAGES];
};
static_assert(sizeof(Memory) <= SHARED_BYTES, "scaled_sums.py reserves too little shared memory");

// A block's part of the matrix.
struct Job { int first_output, first_column, stages; };

// A piece is a stage's gates or its up rows, or all of it. With no more than IN_FLIGHT on their way the memory is
// busy enough. More would only queue, and the kernel before this one would wait in that queue for all that it reads.
DEVICE void copy_weights(Memory& memory, const Job& job, const TensorMap& codes, const TensorMap& scales) {
#pragma unroll 1
  for (unsigned piece = 0; piece < job.stages * STACK; piece++) {
    if (const unsigned older = piece - IN_FLIGHT; piece >= IN_FLIGHT)
      memory.landed[older / STACK % STAGES][older % STACK].wait(older / STACK / STAGES % 2);
    const unsigned turn = piece / STACK, stage = turn % STAGES, half = piece % STACK;
    const int row = half * OUTPUTS + job.first_output, column = job.first_column + turn * DEPTH;
    memory.empty[stage].wait(turn / STAGES % 2 ^ 1);
    Barrier& landed = memory.landed[stage][half];
    copy_box(landed, memory.ring[stage].codes[half * HALF], codes, row, column / 4, sizeof(Stage::codes) / STACK, true);
    copy_box(landed, memory.ring[stage].scales[half], scales, column / GROUP, row, sizeof(Stage::scales) / STACK, true);
    landed.arrive();
  }
}

DEVICE void copy_inputs(Memory& memory, const Job& job, const char* inputs, int tokens, unsigned lane) {
  await_inputs();
#pragma unroll 1
  for (unsigned turn = 0; turn < job.stages; turn++) {
    const unsigned stage = turn % STAGES;
    const char* own = inputs + (job.first_column + turn * DEPTH + lane * 8) * 2;
    memory.empty[stage].wait(turn / STAGES % 2 ^ 1);
#pragma unroll
    for (int token = 0; token < TOKENS; token++) {
      if (token >= tokens) continue;  // whatever lies there only reaches sums that nobody reads
      copy_async((char*)&memory.ring[stage].inputs[token][Stage::input_place(token, lane)], own + token * INPUTS * 2, true);
    }
    arrive_after_copies(memory.ready[stage]);
  }
  commit_copies();
  await_copies<0>();
}

// A byte n is the subnormal bfloat16 n * 2^-133, so a code needs only a mask. The high code of a byte needs not even
// its own: for codes l and h, whose inputs are x and y,
//
//     (l - 8) x + (h - 8) y  =  (l - 8) (x - y / 16) + (16 h + l - 136) (y / 16)
//
// This rounds x - y / 16 to 16 bits, where the other kernels round each weight. The terms in 8 and 136 are the same
// for all rows, and their sums start from those. Inputs are taken times 2^100, to keep the sums in float32's range.
struct GroupInputs {
  unsigned operands[2][2];
  float start[4] = {};

  __device__ __forceinline__ void load(uint4 inputs) {
    constexpr unsigned SIGNS = 0x80008000, TWO_TO_100 = 0x71807180, TWO_TO_96 = 0x6f806f80;
#pragma unroll
    for (int k = 0; k < 2; k++) {
      const unsigned x = k ? inputs.z : inputs.x, y = k ? inputs.w : inputs.y;
      operands[k][0] = fma_pairs<true>(x, TWO_TO_100, fma_pairs<true>(y, TWO_TO_96 | SIGNS, SIGNS));
      operands[k][1] = fma_pairs<true>(y, TWO_TO_96, SIGNS);
      mma<true>(start, {0x80088008, 0x80088008, 0x80888088, 0x80888088}, operands[k]);
    }
  }

  // `upper` and `lower` are the lane's words of its two rows.
  __device__ __forceinline__ void multiply(float (&sums)[4], unsigned upper, unsigned lower) const {
#pragma unroll
    for (int i = 0; i < 4; i++) sums[i] = start[i];
#pragma unroll
    for (int k = 0; k < 2; k++) {
      const unsigned a = __byte_perm(upper, 0, k ? 0x4341 : 0x4240), b = __byte_perm(lower, 0, k ? 0x4341 : 0x4240);
      mma<true>(sums, {a & 0x000f000f, b & 0x000f000f, a, b}, operands[k]);
    }
  }
};
constexpr float UNIT = 1ll << 33;

using Sums = float[ROW_TILES][4];

// Two groups of a stage. A tile is 8 rows from each half of the block.
DEVICE void multiply(Sums& sums, const Stage& stage, unsigned group, unsigned first_row, unsigned lane) {
  GroupInputs inputs[2];
#pragma unroll
  for (int i = 0; i < 2; i++) inputs[i].load(stage.inputs[lane / 4][group * 4 + Stage::input_place(lane / 4, i * 4 + lane % 4)]);

  // Loaded transposed from the two groups in turn, the scales come to each lane as a pair.
  const unsigned half = lane / 8 % 2;
  const uint4* own_codes = &stage.codes[half * HALF + first_row + lane % 8][(group + lane / 16) ^ lane % 8];
  const unsigned short* own_scales = &stage.scales[half % STACK][group + lane % 2][half / STACK * HALF + first_row];
  unsigned words[ROW_TILES][4], scales[4];
  load_matrices<false>(words[0], (const char*)own_codes);
#pragma unroll
  for (int tile = 0; tile < ROW_TILES; tile++) {
    if (tile + 1 < ROW_TILES) load_matrices<false>(words[tile + 1], (const char*)(own_codes + (tile + 1) * 64));
    __syncwarp();  // or the compiler starts many tiles at once, and spills their products
    if (tile % 2 == 0) load_matrices<true>(scales, (const char*)(own_scales + (tile + (tile + 1 < ROW_TILES ? lane / 16 : 0)) * 8));
#pragma unroll
    for (int i = 0; i < 2; i++) {
      float products[4];
      inputs[i].multiply(products, words[tile][2 * i], words[tile][2 * i + 1]);
#pragma unroll
      for (int j = 0; j < 4; j++) {
        const unsigned pair = scales[tile % 2 * 2 + j / 2];
        const float scale = !BFLOAT_SCALES ? widen<false>(pair >> 16 * i) : __uint_as_float(i ? pair & 0xffff0000 : pair << 16);
        sums[tile][j] += products[j] * scale;
      }
    }
  }
}

// Leaves each warp's sums in the spent ring.
DEVICE void multiply_stages(Memory& memory, const Job& job, unsigned warp, unsigned lane) {
  const unsigned first_row = warp / WARPS_ACROSS * ROW_TILES * 8, across = warp % WARPS_ACROSS;
  Sums sums = {};
  await_inputs();
#pragma unroll 1
  for (unsigned turn = across / TEAM, stage = turn, lap = 0; turn < job.stages; turn += TEAMS) {
#pragma unroll
    for (int half = 0; half < STACK; half++) memory.landed[stage][half].wait(lap);
    memory.ready[stage].wait(lap);
    multiply(sums, memory.ring[stage], across % TEAM * 2, first_row, lane);
    memory.empty[stage].arrive_if(lane == 0);
    if ((stage += TEAMS) >= STAGES) stage -= STAGES, lap ^= 1;
  }
  sync_threads(1, WARPS * 32);
#pragma unroll
  for (int i = 0; i < ROW_TILES * 4; i++)
    memory.sums[across][lane % 4 * 2 + i % 2][i / 2 % 2 * HALF + first_row + i / 4 * 8 + lane / 4] = sums[i / 4][i % 4];
  sync_threads(1, WARPS * 32);
}

DEVICE void write_sums(const Memory& memory, const Job& job, char* out, int tokens, int split) {
  const auto total = [&](int token, int row) {
    float sum = 0;
#pragma unroll
    for (int part = 0; part < WARPS_ACROSS; part++) sum += memory.sums[part][token][row];
    return sum * UNIT;
  };
  for (unsigned cell = threadIdx.x * 2; cell < tokens * TILE_OUTPUTS; cell += WARPS * 64) {
    const int token = cell / TILE_OUTPUTS, row = cell % TILE_OUTPUTS;
    if (job.first_output + row >= OUTPUTS) continue;
    float y[2];
#pragma unroll
    for (int i = 0; i < 2; i++) y[i] = ACTIVATION ? activate(total(token, row + i)) * total(token, HALF + row + i) : total(token, row + i);
    const int target = (split * tokens + token) * OUTPUTS + job.first_output + row;
    if (SPLITS > 1) ((float2*)out)[target / 2] = {y[0], y[1]};
    else ((unsigned*)out)[target / 2] = narrow(y[0], y[1]);
  }
}

// With several SPLITS, `out` is float32 [splits, tokens, outputs], for splits.py.
KERNEL_WITH_REGISTERS(REGISTERS)
scaled_sums_product(const __grid_constant__ TensorMap codes, const __grid_constant__ TensorMap scales, const char* inputs, char* out, int tokens) {
  Memory& memory = *(Memory*)shared_memory;
  const unsigned lane = threadIdx.x % 32, warp = uniform(threadIdx.x / 32);
  if (threadIdx.x < STAGES) {
    for (Barrier& landed : memory.landed[threadIdx.x]) landed.expect_threads(1);
    memory.ready[threadIdx.x].expect_threads(32);
    memory.empty[threadIdx.x].expect_threads(WARPS / TEAMS);
  }
  publish_writes();
  __syncthreads();

  const int split = blockIdx.x % SPLITS, first_stage = split * ROW_STAGES / SPLITS;
  const Job job{int(blockIdx.x / SPLITS * TILE_OUTPUTS), first_stage * DEPTH, (split + 1) * ROW_STAGES / SPLITS - first_stage};
  if (warp < WARPS) {
    multiply_stages(memory, job, warp, lane);
    write_sums(memory, job, out, tokens, split);
  } else if (warp == WARPS) {
    copy_inputs(memory, job, inputs, tokens, lane);
  } else if (lane == 0) {
    copy_weights(memory, job, codes, scales);
  }
}

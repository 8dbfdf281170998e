// All that the product kernels know of a matrix's format (see packed.py): how a tile of it is copied to shared
// memory. A file of codes follows, and says how a lane turns its part of a row into 16-bit floats.
//
// problem.py and the kernel's own module supply the constants in capitals that are not defined here. A tile is ROWS
// by DEPTH weights, and the block's first COPIERS threads copy it.

enum Code { UINT2, IQ3, IQ4, UINT4, E2M1, NF4, FP4, UINT8, E4M3, PLAIN };

constexpr Code CODE = Code(CODE_INDEX);
constexpr bool NARROW = CODE < IQ4;  // 32 such codes are only 8 bytes, so they are stored and copied like scales
constexpr int LANE_CODES = CODE == PLAIN ? 8 : CODE < UINT8 ? 32 : 16;  // in a unit of 16 bytes
constexpr int STEP = 4 * LANE_CODES;                                     // in a unit for each lane of a quad
constexpr int ROW_UNITS = DEPTH / LANE_CODES;
constexpr int SCALE_BYTES = CODE == E2M1 || (HAS_BLOCK_SCALES && CODE != IQ3) ? 1 : 2;
constexpr int HIGH_RUN = HIGH_WIDTH == 2 ? 16 : 32;  // the columns in a word of high bits
constexpr int CODEBOOK_BYTES = 2048;

// With an activation, the first half of a tile's rows are gates, and the second half their up rows.
constexpr int STACK = ACTIVATION ? 2 : 1;
constexpr int TILE_OUTPUTS = ROWS / STACK;
constexpr int ROW_BLOCKS = (OUTPUTS + TILE_OUTPUTS - 1) / TILE_OUTPUTS;

static_assert(INPUTS % 32 == 0 && OUTPUTS % 16 == 0 && TILE_OUTPUTS % 16 == 0, "all is copied 16 bytes at a time");
static_assert(DEPTH % STEP == 0, "a tile is made of whole steps");
static_assert(COPIERS % (2 * QUAD_ROWS * ROW_UNITS) == 0 && TILE_OUTPUTS % (COPIERS / ROW_UNITS) == 0, "each pass of the copiers is like the first");

// A table has an entry of BYTES for each row and each RUN columns. This is a tile's part of one.
template <bool PRESENT, int RUN, int BYTES> struct RunTable {
  static_assert(!PRESENT || RUN >= INPUTS || RUN % DEPTH == 0 || DEPTH % RUN == 0, "a tile holds whole runs, or lies in one");
  static constexpr int TILE_RUNS = (DEPTH + RUN - 1) / RUN;
  static constexpr int PITCH = ((ROWS * BYTES + 31) / 32 | 1) * 32;  // odd, so neighbouring runs are in different banks
  char runs[PRESENT ? TILE_RUNS * PITCH : 16];

  __device__ __forceinline__ const char* operator[](unsigned run) const { return runs + run * PITCH; }
};

// With BOXED_CODES, the TMA copies the codes, in swizzled boxes that are BOX_UNITS wide.
constexpr int BOX_UNITS = ROW_UNITS < 8 ? ROW_UNITS : 8;

struct alignas(BOXED_CODES ? 128 * BOX_UNITS : 128) WeightTile {
  uint4 codes[NARROW ? 1 : ROWS * ROW_UNITS];
  RunTable<NARROW, 16, 4> narrow_codes;
  RunTable<HAS_SCALES, GROUP, SCALE_BYTES> scales;
  RunTable<HAS_ZEROS, GROUP, 1> zeros;
  RunTable<HAS_MINS, GROUP, SCALE_BYTES> mins;
  RunTable<HIGH_WIDTH != 0, HIGH_RUN, 4> high_bits;
  RunTable<HAS_BLOCK_SCALES, BLOCK, 2> block_scales;
  RunTable<HAS_BLOCK_MINS, BLOCK, 2> block_mins;
  char codebook[CODE == IQ3 ? CODEBOOK_BYTES : 16];

  // Two quads read together, from rows that are QUAD_ROWS apart. This gives each its own half of the banks.
  DEVICE unsigned place(unsigned row, unsigned unit) {
    if (BOXED_CODES) return (unit / BOX_UNITS * ROWS + row) * BOX_UNITS + (unit ^ row * BOX_UNITS / 8) % BOX_UNITS;
    const unsigned flip = row / QUAD_ROWS % 2;
    if (ROW_UNITS % 8) return (QUAD_ROWS > 1 ? row ^ flip : row) * ROW_UNITS + unit;
    return row * ROW_UNITS + (unit ^ flip * 4);
  }
};

// Calls `copy(pass, row, unit)` for this thread's share of a table of 16-byte units, where the row is `pass + row`.
// Only the constant `pass` changes from call to call, so each address is one register plus a constant.
template <int HEIGHT, int UNITS, class Copy> DEVICE void for_units(Copy copy) {
#pragma unroll
  for (unsigned first = 0; first < HEIGHT * UNITS; first += COPIERS) {
    if (first + COPIERS > HEIGHT * UNITS && first + threadIdx.x >= HEIGHT * UNITS) continue;
    if (COPIERS % UNITS == 0) copy(first / UNITS, threadIdx.x / UNITS, threadIdx.x % UNITS);
    else copy(0, (first + threadIdx.x) / UNITS, (first + threadIdx.x) % UNITS);
  }
}

// The matrix in global memory.
struct Tables {
  const char *codes, *scales, *zeros, *mins, *high_bits, *block_scales, *block_mins;
  const float* row_scales;
  const char* codebook;
};

// One block of ROWS rows of one expert. Whatever lies past the matrix's end arrives as zero bytes.
struct Weights {
  static constexpr int ROW_BYTES = INPUTS / LANE_CODES * 16;
  Tables tables;  // from the block's first row on
  int first_output;

  __device__ __forceinline__ Weights(const Tables& all, int expert, int row_block) : first_output(row_block * TILE_OUTPUTS) {
    const long long rows_before = (long long)expert * STACK * OUTPUTS;
    const auto start = [&](int run, int bytes) { return (rows_before * ((INPUTS + run - 1) / run) + first_output) * bytes; };
    tables.codes = all.codes + (NARROW ? start(16, 4) : (rows_before + first_output) * ROW_BYTES);
    tables.scales = all.scales + start(GROUP, SCALE_BYTES);
    tables.zeros = all.zeros + start(GROUP, 1);
    tables.mins = all.mins + start(GROUP, SCALE_BYTES);
    tables.high_bits = all.high_bits + start(HIGH_RUN, 4);
    tables.block_scales = all.block_scales + start(BLOCK, 2);
    tables.block_mins = all.block_mins + start(BLOCK, 2);
    tables.row_scales = all.row_scales + rows_before + first_output;
    tables.codebook = all.codebook;
  }

  DEVICE unsigned output_of(unsigned row) { return STACK == 2 ? row % TILE_OUTPUTS : row; }
  DEVICE unsigned source(unsigned row) { return output_of(row) + (STACK == 2 && row >= TILE_OUTPUTS ? OUTPUTS : 0); }

  __device__ __forceinline__ bool has(unsigned row) const {
    return OUTPUTS % TILE_OUTPUTS == 0 || first_output + output_of(row) < OUTPUTS;
  }

  template <bool PRESENT, int RUN, int BYTES>
  __device__ __forceinline__ void copy_runs(RunTable<PRESENT, RUN, BYTES>& target, const char* table, unsigned column) const {
    using Table = RunTable<PRESENT, RUN, BYTES>;
    if (!PRESENT) return;
    const char* start = table + column / RUN * (STACK * OUTPUTS * BYTES);
    for_units<Table::TILE_RUNS, ROWS * BYTES / 16>([&](int pass, unsigned run, unsigned unit) {
      const unsigned row = unit * 16 / BYTES;
      const bool real = has(row) && (INPUTS % DEPTH == 0 || column / RUN + pass + run < (INPUTS + RUN - 1) / RUN);
      const char* own = start + (run * (STACK * OUTPUTS) + source(row)) * BYTES;
      copy_async(target.runs + (pass + run) * Table::PITCH + unit * 16, own + pass * (STACK * OUTPUTS * BYTES), real);
    });
  }

  __device__ __forceinline__ void copy(WeightTile& tile, unsigned column) const {
    const char* start = tables.codes + column / LANE_CODES * 16;
    if (!NARROW && !BOXED_CODES) for_units<ROWS, ROW_UNITS>([&](int pass, unsigned row, unsigned unit) {
      const bool real = has(output_of(pass) + row) && (INPUTS % DEPTH == 0 || column + unit * LANE_CODES < INPUTS);
      uint4* target = tile.codes + WeightTile::place(row, unit);
      const char* own = start + (row * ROW_BYTES + unit * 16);
      copy_async((char*)(target + pass * ROW_UNITS), own + (long long)source(pass) * ROW_BYTES, real);
    });
    copy_runs(tile.narrow_codes, tables.codes, column);
    copy_runs(tile.scales, tables.scales, column);
    copy_runs(tile.zeros, tables.zeros, column);
    copy_runs(tile.mins, tables.mins, column);
    copy_runs(tile.high_bits, tables.high_bits, column);
    copy_runs(tile.block_scales, tables.block_scales, column);
    copy_runs(tile.block_mins, tables.block_mins, column);
    if (CODE == IQ3) for_units<CODEBOOK_BYTES / 16, 1>([&](int pass, unsigned unit, unsigned) {
      copy_async(tile.codebook + (pass + unit) * 16, tables.codebook + (pass + unit) * 16, true);
    });
  }

  __device__ __forceinline__ float row_scale(unsigned row) const;
};

// Unpacking is what a product of a few tokens spends its instructions on, so an integer is never converted. Masked
// out of its word, code q already is the subnormal bfloat16 q * 2^-133, from either half of a byte. One fma makes
//
//     (q * 2^-133) * (scale * 2^100) - scale * midpoint * 2^-33  =  (q - midpoint) * scale * 2^-33
//
// with a single rounding, since the midpoint is a power of two. Any other zero takes two steps: the same without the
// scale, which is exact, and then the scale. So does float16, which lacks the range: its codes go into the last bits
// of 1024, and that is subtracted with the zero.
constexpr bool INTEGER = CODE <= UINT4 || CODE == UINT8;
constexpr bool ONE_FMA = INTEGER && BFLOAT && HAS_SCALES && !HAS_ZEROS;
constexpr int MIDPOINT_BITS = (CODE == UINT2 ? 1 : CODE == UINT4 ? 3 : 7) + HIGH_WIDTH;

// What a row's sums are still to be multiplied by.
__device__ __forceinline__ float Weights::row_scale(unsigned row) const {
  constexpr float UNIT = INTEGER && BFLOAT ? float(1ll << 33) : 1;
  return HAS_ROW_SCALES && has(row) ? UNIT * tables.row_scales[source(row)] : UNIT;
}

// These three work on pairs of 16-bit floats.
constexpr unsigned SIGNS = 0x80008000;
template <int EXPONENT> constexpr unsigned TWO_TO = (BFLOAT ? (127 + EXPONENT) * 128 : (15 + EXPONENT) * 1024) * 0x10001u;
DEVICE unsigned times(unsigned a, unsigned b) { return fma_pairs<BFLOAT>(a, b, SIGNS); }

// The left operand of a 16 x 16 product: the k-th four weights of each of a lane's two rows.
template <class Codes> DEVICE void unpack(unsigned (&operand)[4], const Codes (&rows)[2], int k) {
#pragma unroll
  for (int i = 0; i < 4; i++) operand[i] = rows[i % 2].pair(2 * k + i / 2);
}

// All that the product kernels know of a matrix's format (see packed.py): how a tile of it is copied to shared
// memory, and how a lane turns 16 bytes of a row into 16-bit floats.
//
// problem.py and the kernel's own module supply the constants in capitals that are not defined here. A tile is ROWS
// by DEPTH weights, and the block's first COPIERS threads copy it.

enum Code { UINT4, E2M1, UINT8, E4M3, PLAIN };

constexpr Code CODE = Code(CODE_INDEX);
constexpr int LANE_CODES = CODE == PLAIN ? 8 : CODE < UINT8 ? 32 : 16;  // in a unit of 16 bytes
constexpr int STEP = 4 * LANE_CODES;                                     // in a unit for each lane of a quad
constexpr int ROW_UNITS = DEPTH / LANE_CODES;
constexpr int GROUPS = (INPUTS + GROUP - 1) / GROUP;
constexpr int TILE_GROUPS = (DEPTH + GROUP - 1) / GROUP;
constexpr int SCALE_BYTES = CODE == E2M1 ? 1 : 2;
constexpr bool READ_ONCE = TOKENS <= 16;  // with more, another tile of tokens may want the same weights

// With an activation, the first half of a tile's rows are gates, and the second half their up rows.
constexpr int STACK = ACTIVATION ? 2 : 1;
constexpr int TILE_OUTPUTS = ROWS / STACK;
constexpr int ROW_BLOCKS = (OUTPUTS + TILE_OUTPUTS - 1) / TILE_OUTPUTS;

static_assert(INPUTS % 32 == 0 && OUTPUTS % 16 == 0 && TILE_OUTPUTS % 16 == 0, "all is copied 16 bytes at a time");
static_assert(DEPTH % STEP == 0, "a tile is made of whole steps");
static_assert(COPIERS % (4 * ROW_UNITS) == 0 && TILE_OUTPUTS % (COPIERS / ROW_UNITS) == 0, "each pass of the copiers is like the first");
static_assert(GROUPS == 1 || GROUP % DEPTH == 0 || DEPTH % GROUP == 0, "a tile holds whole groups, or lies in one");

// An entry for each group and row. An odd pitch of 32 bytes keeps neighbouring groups in different banks.
template <bool PRESENT, int BYTES> using GroupTable = char[PRESENT ? TILE_GROUPS : 1][((ROWS * BYTES + 31) / 32 | 1) * 32];

struct alignas(128) WeightTile {
  uint4 codes[ROWS * ROW_UNITS];
  GroupTable<HAS_SCALES, SCALE_BYTES> scales;
  GroupTable<HAS_ZEROS, 1> zeros;

  // Two quads read together, from rows that are one or two apart. This gives each its own half of the banks.
  DEVICE unsigned place(unsigned row, unsigned unit) {
    const unsigned flip = ROW_UNITS % 8 ? row / 2 : row ^ row / 2;
    return ROW_UNITS == 4 ? (row ^ flip % 2) * 4 + unit : row * ROW_UNITS + (ROW_UNITS % 8 ? unit : unit ^ flip % 2 * 4);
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
  const char *codes, *scales, *zeros;
  const float* row_scales;
};

// One block of ROWS rows of one expert. Whatever lies past the matrix's end arrives as zero bytes.
struct Weights {
  static constexpr int ROW_BYTES = INPUTS / LANE_CODES * 16;
  Tables tables;  // from the block's first row on
  int first_output;

  __device__ __forceinline__ Weights(const Tables& all, int expert, int row_block) : first_output(row_block * TILE_OUTPUTS) {
    const long long rows_before = (long long)expert * STACK * OUTPUTS;
    tables.codes = all.codes + (rows_before + first_output) * ROW_BYTES;
    tables.scales = all.scales + (rows_before * GROUPS + first_output) * SCALE_BYTES;
    tables.zeros = all.zeros + rows_before * GROUPS + first_output;
    tables.row_scales = all.row_scales + rows_before + first_output;
  }

  DEVICE unsigned output_of(unsigned row) { return STACK == 2 ? row % TILE_OUTPUTS : row; }
  DEVICE unsigned source(unsigned row) { return output_of(row) + (STACK == 2 && row >= TILE_OUTPUTS ? OUTPUTS : 0); }

  __device__ __forceinline__ bool has(unsigned row) const {
    return OUTPUTS % TILE_OUTPUTS == 0 || first_output + output_of(row) < OUTPUTS;
  }

  template <int BYTES, class Table> __device__ __forceinline__ void copy_groups(Table& target, const char* table, unsigned column) const {
    const char* start = table + column / GROUP * (STACK * OUTPUTS * BYTES);
    for_units<TILE_GROUPS, ROWS * BYTES / 16>([&](int pass, unsigned group, unsigned unit) {
      const unsigned row = unit * 16 / BYTES;
      const bool real = has(row) && (INPUTS % DEPTH == 0 || column / GROUP + pass + group < GROUPS);
      const char* own = start + (group * (STACK * OUTPUTS) + source(row)) * BYTES;
      copy_async(target[group] + unit * 16 + pass * sizeof target[0], own + pass * (STACK * OUTPUTS * BYTES), real);
    });
  }

  __device__ __forceinline__ void copy(WeightTile& tile, unsigned column) const {
    const char* start = tables.codes + column / LANE_CODES * 16;
    for_units<ROWS, ROW_UNITS>([&](int pass, unsigned row, unsigned unit) {
      const bool real = has(output_of(pass) + row) && (INPUTS % DEPTH == 0 || column + unit * LANE_CODES < INPUTS);
      uint4* target = tile.codes + WeightTile::place(row, unit);
      const char* own = start + (row * ROW_BYTES + unit * 16);
      copy_async<READ_ONCE>((char*)(target + pass * ROW_UNITS), own + (long long)source(pass) * ROW_BYTES, real);
    });
    if (HAS_SCALES) copy_groups<SCALE_BYTES>(tile.scales, tables.scales, column);
    if (HAS_ZEROS) copy_groups<1>(tile.zeros, tables.zeros, column);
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
constexpr bool INTEGER = CODE == UINT4 || CODE == UINT8;
constexpr bool ONE_FMA = INTEGER && BFLOAT && HAS_SCALES && !HAS_ZEROS;
constexpr int MIDPOINT_BITS = CODE == UINT4 ? 3 : 7;

// What a row's sums are still to be multiplied by.
__device__ __forceinline__ float Weights::row_scale(unsigned row) const {
  constexpr float UNIT = INTEGER && BFLOAT ? float(1ll << 33) : 1;
  return HAS_ROW_SCALES && has(row) ? UNIT * tables.row_scales[source(row)] : UNIT;
}

// These three work on pairs of 16-bit floats.
constexpr unsigned SIGNS = 0x80008000;
template <int EXPONENT> constexpr unsigned TWO_TO = (BFLOAT ? (127 + EXPONENT) * 128 : (15 + EXPONENT) * 1024) * 0x10001u;
DEVICE unsigned times(unsigned a, unsigned b) { return fma_pairs<BFLOAT>(a, b, SIGNS); }

// Two small floats, whose signs are at the top of either half of `signs`, and whose other bits lie in `fields` where
// a 16-bit float's exponent ends and its mantissa begins. As in unpack.py.
template <int EXPONENT_BITS, int MANTISSA_BITS> DEVICE unsigned small_floats(unsigned signs, unsigned fields) {
  constexpr unsigned MASK = (((1 << (EXPONENT_BITS + MANTISSA_BITS)) - 1) << ((BFLOAT ? 7 : 10) - MANTISSA_BITS)) * 0x10001;
  return times((signs & SIGNS) | (fields & MASK), TWO_TO<(BFLOAT ? 128 : 16) - (1 << (EXPONENT_BITS - 1))>);
}

// Two e4m3 bytes of a word. Extended to 16 bits and shifted, each has its sign and its fields in place.
template <int FIRST, int SECOND> DEVICE unsigned e4m3_pair(unsigned word) {
  const unsigned bits = extend_bytes<FIRST, SECOND>(word) << (BFLOAT ? 4 : 7);
  return small_floats<4, 3>(bits, bits);
}

// What a lane knows about 16 bytes of one row.
struct Codes {
  static constexpr int SCALES = GROUP < LANE_CODES ? LANE_CODES / GROUP : 1;
  unsigned words[4];
  unsigned scales[SCALES];
  unsigned factors[SCALES][2], offsets[SCALES][2];  // for an integer in a byte's low bits, and in its high four

  __device__ __forceinline__ void load(const WeightTile& tile, int row, int unit) {
    const uint4 codes = tile.codes[WeightTile::place(row, unit)];
    words[0] = codes.x, words[1] = codes.y, words[2] = codes.z, words[3] = codes.w;
#pragma unroll
    for (int i = 0; i < SCALES; i++) {
      const int group = unsigned(unit * LANE_CODES) / GROUP + i;
      if (HAS_SCALES && CODE == E2M1) scales[i] = e4m3_pair<0, 0>((unsigned char)tile.scales[group][row]);
      else if (HAS_SCALES) scales[i] = twice(((const unsigned short*)tile.scales[group])[row]);
      if (INTEGER) prepare_integers(i, HAS_ZEROS ? (unsigned char)tile.zeros[group][row] : 1 << MIDPOINT_BITS);
    }
  }

  __device__ __forceinline__ void prepare_integers(int i, unsigned short zero) {
    if constexpr (BFLOAT) {
      const auto scaled = [&](unsigned x) { return ONE_FMA ? times(scales[i], x) : x; };
      factors[i][0] = scaled(TWO_TO<100>);
      factors[i][1] = scaled(TWO_TO<96>);
      offsets[i][0] = HAS_ZEROS ? times(twice(zero), TWO_TO<100> | SIGNS) : scaled(TWO_TO<MIDPOINT_BITS - 33> | SIGNS);
      offsets[i][1] = offsets[i][0];
    } else {
      factors[i][0] = TWO_TO<0>;
      factors[i][1] = TWO_TO<-4>;
      offsets[i][0] = (TWO_TO<10> | SIGNS) + zero * 0x10001;
      offsets[i][1] = (TWO_TO<6> | SIGNS) + zero * 0x100010;
    }
  }

  // Weights 2i and 2i + 1.
  __device__ __forceinline__ unsigned pair(int i) const {
    const int group = 2 * i * SCALES / LANE_CODES;
    const unsigned word = words[i * 8 / LANE_CODES];
    unsigned x = word;
    if (CODE == UINT4) {
      const unsigned shifted = word >> i / 2 % 2 * 8, mask = 0x000f000f << i % 2 * 4;
      x = fma_pairs<BFLOAT>(BFLOAT ? shifted & mask : mask_into(shifted, mask, TWO_TO<10>), factors[group][i % 2], offsets[group][i % 2]);
    } else if (CODE == UINT8) {
      const unsigned codes = __byte_perm(word, BFLOAT ? 0 : TWO_TO<10>, i % 2 ? 0x5352 : 0x5150);
      x = fma_pairs<BFLOAT>(codes, factors[group][0], offsets[group][0]);
    } else if (CODE == E2M1) {
      const unsigned top = word << (12 - i % 4 * 4);
      x = small_floats<2, 1>(top, top >> (BFLOAT ? 6 : 3));
    } else if (CODE == E4M3) {
      x = i % 2 ? e4m3_pair<2, 3>(word) : e4m3_pair<0, 1>(word);
    }
    return HAS_SCALES && !ONE_FMA ? times(x, scales[group]) : x;
  }
};

// The left operand of a 16 x 16 product: the k-th four weights of each of a lane's two rows.
DEVICE void unpack(unsigned (&operand)[4], const Codes (&rows)[2], int k) {
#pragma unroll
  for (int i = 0; i < 4; i++) operand[i] = rows[i % 2].pair(2 * k + i / 2);
}

// Tiles of the cache's rows: how they reach shared memory, and how their codes become the tensor cores' operands.
//
// cuda_decode.py supplies the constants in capitals that are not defined here.

enum Code { BFLOAT16, FLOAT16, E4M3, E5M2, UINT8, UINT4, UINT3 };

constexpr Code CODE = Code(CODE_INDEX);
constexpr Code PRECISE_CODE = RECENT ? UINT8 : CODE;  // of the copies of the sinks and the RECENT tokens
constexpr bool BFLOAT = CODE == BFLOAT16;  // planes of every other code are float16
constexpr bool INTEGER = CODE >= UINT8;
constexpr int TILE = 16;  // tokens: the long side of an `mma`
constexpr unsigned ALL_LANES = 0xffffffff;

template <Code C> constexpr int PLANES = C >= UINT4 ? 4 : C >= E4M3 ? 2 : 1;  // codes in a word: see codec.py

static_assert(SLAB_TOKENS % TILE == 0 && PRECISE_SLAB_TOKENS % TILE == 0, "a tile lies in one slab");
static_assert(SCALED || !INTEGER, "integer codes need a step and a low");
static_assert(!RECENT || CODE >= UINT4, "a format and its precise copies differ in nothing but their planes");

// One plane of two words, as two float16 in units of `plane_unit`.
template <Code C> DEVICE unsigned plane_of(unsigned words, int plane) {
  if (C >= UINT4) return (words >> plane / 2 * 8) & (0x000f000f << plane % 2 * 4);
  if (C == UINT8) return plane ? __byte_perm(words, 0, 0x4341) : words & 0x00ff00ff;
  if (C == E5M2) return plane ? words & 0xff00ff00 : __byte_perm(words, 0, 0x2404);
  if (C != E4M3) return words;
#ifdef NATIVE_FP8
  return widen_e4m3(__byte_perm(words, 0, 0x3120) >> plane * 16);
#else
  words = plane ? words : words << 8;
  return (words & 0x80008000) | (words >> 1 & 0x3f803f80);  // the sign stays, and the exponent gains a bit
#endif
}

// For the sums of V, plane 2 of 4-bit codes keeps plane 3 above it. That saves a mask, and is subtracted at the end.
template <Code C> DEVICE unsigned summed_plane(unsigned words, int plane) {
  if (C < UINT4 || plane < 2) return plane_of<C>(words, plane);
  return __byte_perm(words, 0, 0x4341) & (plane == 2 ? 0xffffffff : 0x00f000f0);
}

// A code's value, divided by the float16 that `plane_of` makes of it.
template <Code C> DEVICE constexpr float plane_unit(int plane) {
#ifndef NATIVE_FP8
  if (C == E4M3) return 0x1p8f;
#endif
  return C >= UINT4 && plane % 2 ? 0x1p20f : INTEGER ? 0x1p24f : 1;
}

// A value is `code * step + low`.
struct Scale { float step, low; };

DEVICE Scale scale_of(unsigned bits) {
  if (!SCALED) return {1, 0};
  if (!INTEGER) return {__uint_as_float(bits), 0};
  return {__uint_as_float(bits << 16), __uint_as_float(bits & 0xffff0000)};
}

// One warp's share of a tile of keys or values: a *team* of warps divides the dims. In shared memory the rows lie end
// to end, in units of 16 bytes. They are swizzled, so that reading one unit of eight rows meets no bank conflict:
//
//     row 0   | 0 | 1 | 2 | 3 | 4 | 5 | 6 | 7 |      unit u lies at u ^ swizzle(row)
//     row 1   | 1 | 0 | 3 | 2 | 5 | 4 | 7 | 6 |
//     row 2   | 2 | 3 | 0 | 1 | 6 | 7 | 4 | 5 |      a *step* is two units: the 16 words of one `mma`
template <Code C, int DIM> struct Side {
  static constexpr int DIMS = DIM / TEAM, BYTES = DIMS * 2 / PLANES<C>;
  // In the cache, a unit of 3-bit codes is folded into 12 bytes.
  static constexpr int UNIT_BYTES = C == UINT3 ? 12 : 16;
  static constexpr int SHARE_BYTES = BYTES / 16 * UNIT_BYTES, ROW_BYTES = SHARE_BYTES * TEAM;
  static constexpr int UNITS = BYTES / 16, STEPS = (UNITS + 1) / 2;
  static constexpr int SWIZZLES = UNITS % 8 ? UNITS & -UNITS : 8;
  static constexpr bool REGULAR = 32 % UNITS == 0;  // then a lane's offsets follow from its first ones
  static_assert(BYTES % 16 == 0, "a warp's share of a row is whole units");

  int first_read, first_write, first_source;

  DEVICE int swizzle(int row) { return row / (8 / SWIZZLES) % SWIZZLES; }
  DEVICE int place(int row, int unit) { return row * BYTES + (unit ^ swizzle(row)) * 16; }

  // Half a step past the row's end repeats the last unit.
  DEVICE int read_offset(int step, int lane) { return place(lane % 16, min(2 * step + lane / 16, UNITS - 1)); }

  // The shuffles change nothing, but keep the compiler from working these out again for every tile.
  __device__ __forceinline__ Side(int lane)
      : first_read(__shfl_sync(ALL_LANES, read_offset(0, lane), lane)),
        first_write(__shfl_sync(ALL_LANES, place(lane / UNITS, lane % UNITS), lane)),
        first_source(__shfl_sync(ALL_LANES, lane / UNITS * ROW_BYTES + lane % UNITS * UNIT_BYTES, lane)) {}

  // What this lane names for `load_matrices`.
  __device__ __forceinline__ const char* fragment(const char* tile, int step, int lane) const {
    return REGULAR ? tile + (first_read ^ step % 4 * 32) + step / 4 * 128 : tile + read_offset(step, lane);
  }

  // Calls `visit(offset in the tile, offset in the cache, row)` for each unit that this lane copies.
  template <class Visit> __device__ __forceinline__ void own_units(int lane, Visit visit) const {
#pragma unroll
    for (int first = 0; first < TILE * UNITS; first += 32) {
      if (UNITS % 2 && first + lane >= TILE * UNITS) continue;
      if (REGULAR) {
        const int rows = first / UNITS;
        const int target = (first_write ^ swizzle(rows) * 16) + first * 16;
        visit(target, size_t(unsigned(first_source)) + rows * ROW_BYTES, rows + lane / UNITS);
      } else {
        const int row = (first + lane) / UNITS, unit = (first + lane) % UNITS;
        visit(place(row, unit), size_t(row * ROW_BYTES + unit * UNIT_BYTES), row);
      }
    }
  }

  __device__ __forceinline__ void copy(char* tile, const char* source, int written_rows, int lane) const {
    own_units(lane, [&](int target, size_t offset, int row) {
      // Unwritten float codes may be NaN, which a zero weight would not hide. Integer codes are always finite.
      if (C != UINT3) return copy_async(tile + target, source + offset, INTEGER || row < written_rows);
#pragma unroll
      for (int piece = 0; piece < 12; piece += 4) copy_four_async(tile + target + piece, source + offset + piece);
    });
  }

  // Gives each 3-bit code a nibble, in the units that this lane would copy. See `CacheFormat`.
  __device__ __forceinline__ void unfold(char* tile, int lane) const {
    own_units(lane, [&](int target, size_t, int) {
      constexpr unsigned CODES = 0x77777777, LOWEST = 0x11111111;
      const uint4 folded = *(uint4*)(tile + target);
      const unsigned last = (folded.x >> 3 & LOWEST) | (folded.y >> 2 & LOWEST << 1) | (folded.z >> 1 & LOWEST << 2);
      *(uint4*)(tile + target) = {folded.x & CODES, folded.y & CODES, folded.z & CODES, last};
    });
  }
};
template <Code C> using Keys = Side<C, KEY_DIM>;
template <Code C> using Values = Side<C, VALUE_DIM>;

// One tile, as a warp holds it.
template <Code C> struct Stage {
  char keys[TILE * Keys<C>::BYTES], values[TILE * Values<C>::BYTES];
  unsigned scales[2][TILE];  // of keys, then of values
};

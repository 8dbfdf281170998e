// Tiles of the cache's rows: how they reach shared memory, and how their codes become the tensor cores' operands.
//
// cuda_decode.py supplies the constants in capitals that are not defined here.

enum Code { BFLOAT16, FLOAT16, E4M3, E5M2, UINT8, UINT4, UINT3 };

constexpr Code CODE = Code(CODE_INDEX);
constexpr bool BFLOAT = CODE == BFLOAT16;  // planes of every other code are float16
constexpr bool INTEGER = CODE >= UINT8;
constexpr int TILE = 16;  // tokens: the long side of an `mma`
constexpr int HALF_TILE = TILE / 2;

constexpr int PLANES = CODE >= UINT4 ? 4 : CODE >= E4M3 ? 2 : 1;  // codes in a word: see codec.py

static_assert(SLAB_TOKENS % TILE == 0 && PRECISE_SLAB_TOKENS % TILE == 0, "a tile lies in one slab");
static_assert(SCALED || !INTEGER, "integer codes need a step and a low");
static_assert(!RECENT || CODE >= UINT4, "precise copies are read as nibbles");

// One plane of two words, as two float16 in units of `plane_unit`.
DEVICE unsigned plane_of(unsigned words, int plane) {
  if (CODE >= UINT4) return (words >> plane / 2 * 8) & (0x000f000f << plane % 2 * 4);
  if (CODE == UINT8) return plane ? __byte_perm(words, 0, 0x4341) : words & 0x00ff00ff;
  if (CODE == E5M2) return plane ? words & 0xff00ff00 : __byte_perm(words, 0, 0x2404);
  if (CODE != E4M3) return words;
#ifdef NATIVE_FP8
  return widen_e4m3(__byte_perm(words, 0, 0x3120) >> plane * 16);
#else
  words = plane ? words : words << 8;
  return (words & 0x80008000) | (words >> 1 & 0x3f803f80);  // the sign stays, and the exponent gains a bit
#endif
}

// For the sums of V, plane 2 of 4-bit codes keeps plane 3 above it. That saves a mask, and is subtracted at the end.
DEVICE unsigned summed_plane(unsigned words, int plane) {
  if (CODE < UINT4 || plane < 2) return plane_of(words, plane);
  return __byte_perm(words, 0, 0x4341) & (plane == 2 ? 0xffffffff : 0x00f000f0);
}

// A code's value, divided by the float16 that `plane_of` makes of it.
DEVICE constexpr float plane_unit(int plane) {
#ifndef NATIVE_FP8
  if (CODE == E4M3) return 0x1p8f;
#endif
  return CODE >= UINT4 && plane % 2 ? 0x1p20f : INTEGER ? 0x1p24f : 1;
}

// A value is `code * step + low`.
struct Scale { float step, low; };

DEVICE Scale scale_of(unsigned bits) {
  if (!SCALED) return {1, 0};
  if (!INTEGER) return {__uint_as_float(bits), 0};
  return {__uint_as_float(bits << 16), __uint_as_float(bits & 0xffff0000)};
}

// The scale of a precise copy's high nibbles has 16 times its step, and that of its low nibbles has no `low`.
DEVICE unsigned nibble_scale(unsigned bits, bool high) { return high ? bits + (4 << 7) : bits & 0xffff; }

// Changes nothing, but keeps the compiler from working `x` out again for every tile.
DEVICE int kept(int x, int lane) { return __shfl_sync(ALL_LANES, x, lane); }

template <bool STREAMED> DEVICE void copy_unit(char* target, int constant_offset, const char* source, bool real) {
  if (STREAMED) stream_async(per_lane(target) + constant_offset, source, real);
  else copy_async(target + constant_offset, source, real);
}

// One warp's share of a tile of keys or values: a *team* of warps divides the dims. In shared memory the rows lie end
// to end, in units of 16 bytes. They are swizzled, so that reading one unit of eight rows meets no bank conflict:
//
//     row 0   | 0 | 1 | 2 | 3 | 4 | 5 | 6 | 7 |      unit u lies at u ^ swizzle(row)
//     row 1   | 1 | 0 | 3 | 2 | 5 | 4 | 7 | 6 |
//     row 2   | 2 | 3 | 0 | 1 | 6 | 7 | 4 | 5 |      a *step* is two units: the 16 words of one `mma`
template <int DIM> struct Side {
  static constexpr int DIMS = DIM / TEAM, BYTES = DIMS * 2 / PLANES;
  // In the cache, a unit of 3-bit codes is folded into 12 bytes.
  static constexpr int UNIT_BYTES = CODE == UINT3 ? 12 : 16;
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

  // `origin` is the offset in a slab of this warp's share of the first row.
  __device__ __forceinline__ Side(unsigned origin, int lane)
      : first_read(kept(read_offset(0, lane), lane)),
        first_write(kept(place(lane / UNITS, lane % UNITS), lane)),
        first_source(kept(origin + (REGULAR && CODE != UINT3 ? lane / UNITS * ROW_BYTES + lane % UNITS * 16 : 0), lane)) {}

  // What this lane names for `load_matrices`.
  __device__ __forceinline__ const char* fragment(const char* tile, int step, int lane) const {
    if (REGULAR || UNITS % 8 == 0) return tile + (first_read ^ step % 4 * 32) + step / 4 * 128;
    return tile + read_offset(step, lane);
  }

  // Where unit `first + lane` lies, counting row by row: at this, plus `rest(first)`.
  __device__ __forceinline__ int own_unit(int first, int lane) const {
    return REGULAR ? first_write ^ swizzle(first / UNITS) * 16 : place((first + lane) / UNITS, (first + lane) % UNITS);
  }
  DEVICE int rest(int first) { return REGULAR ? first * 16 : 0; }

  // Starts to copy 16 rows of a slab.
  template <bool STREAMED>
  __device__ __forceinline__ void copy(char* tile, const char* slab, unsigned first_row, int written_rows, int lane) const {
    const char* source = slab + (first_source + first_row * ROW_BYTES);
    if (CODE == UINT3) return copy_folded<STREAMED>(tile, source, lane);
#pragma unroll
    for (int first = 0; first < TILE * UNITS; first += 32) {
      if (UNITS % 2 && first + lane >= TILE * UNITS) continue;
      const int row = REGULAR ? first / UNITS + lane / UNITS : (first + lane) / UNITS;
      const int offset = REGULAR ? first / UNITS * ROW_BYTES : row * ROW_BYTES + (first + lane) % UNITS * 16;
      // Unwritten float codes may be NaN, which a zero weight would not hide. Integer codes are always finite.
      copy_unit<STREAMED>(tile + own_unit(first, lane), rest(first), source + offset, INTEGER || row < written_rows);
    }
  }

  // Folded units arrive end to end, in the first three quarters of the tile.
  template <bool STREAMED> DEVICE void copy_folded(char* tile, const char* source, int lane) {
    constexpr unsigned PIECE = TEAM == 1 || SHARE_BYTES % 16 == 0 ? 16 : 4, END = TILE * SHARE_BYTES;
#pragma unroll
    for (unsigned first = 0; first < END; first += 32 * PIECE) {
      const unsigned at = first + lane * PIECE;
      if (first + 32 * PIECE > END && at >= END) continue;
      const char* piece = source + at + size_t(at / SHARE_BYTES * (ROW_BYTES - SHARE_BYTES));
      if (PIECE == 16) copy_unit<STREAMED>(tile + lane * PIECE, first, piece, true);
      else copy_four_async(tile + at, piece);
    }
  }

  // Gives each 3-bit code a nibble: see `CacheFormat`. Units move up as they grow, so the last go first.
  __device__ __forceinline__ void unfold(char* tile, int lane) const {
    constexpr unsigned CODES = 0x77777777, LOWEST = 0x11111111;
    constexpr int LAST = (TILE * UNITS - 1) / 32 * 32;
    struct Folded { unsigned x, y, z; };
    const Folded* units = (const Folded*)tile + lane;
    Folded next = units[LAST];
#pragma unroll
    for (int first = LAST; first >= 0; first -= 32) {
      const Folded folded = next;
      if (first) next = units[first - 32];
      const unsigned last = (folded.x >> 3 & LOWEST) | (folded.y >> 2 & LOWEST << 1) | (folded.z >> 1 & LOWEST << 2);
      __syncwarp();
      if (UNITS % 2 == 0 || first + lane < TILE * UNITS)
        *(uint4*)(tile + own_unit(first, lane) + rest(first)) = {folded.x & CODES, folded.y & CODES, folded.z & CODES, last};
    }
  }

  // Eight precise copies make a tile too. Row r gets the high nibbles of token r's codes, and row r + 8 the low ones.
  // Calls `visit(unit in row r, unit in row r + 8, offset of their 32 dims in the cache)` for those that this lane copies.
  template <class Visit> DEVICE void own_pairs(char* tile, int lane, Visit visit) {
#pragma unroll 2
    for (unsigned first = 0; first < HALF_TILE * UNITS; first += 32) {
      const unsigned row = (first + lane) / UNITS, unit = (first + lane) % UNITS;
      if (UNITS % 4 == 0 || row < HALF_TILE)
        visit(tile + place(row, unit), tile + place(row + HALF_TILE, unit), row * DIM + unit * 32);
    }
  }

  DEVICE void copy_precise(char* tile, const char* source, int lane) {
    own_pairs(tile, lane, [&](char* high, char* low, int offset) {
      copy_async(high, source + offset, true);
      copy_async(low, source + offset + 16, true);
    });
  }

  DEVICE void part_nibbles(char* tile, int lane) {
    own_pairs(tile, lane, [](char* high, char* low, int) {
      struct alignas(16) Unit { unsigned pieces[4]; };
      const Unit bytes[2] = {*(Unit*)high, *(Unit*)low};
      Unit highs, lows;
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const unsigned* dims = &bytes[i / 2].pieces[i % 2 * 2];
        const unsigned even = __byte_perm(dims[0], dims[1], 0x6420), odd = __byte_perm(dims[0], dims[1], 0x7531);
        highs.pieces[i] = (even >> 4 & 0x0f0f0f0f) | (odd & 0xf0f0f0f0);
        lows.pieces[i] = (even & 0x0f0f0f0f) | (odd << 4 & 0xf0f0f0f0);
      }
      *(Unit*)high = highs, *(Unit*)low = lows;
    });
  }
};
using Keys = Side<KEY_DIM>;
using Values = Side<VALUE_DIM>;

// One tile, as a warp holds it.
struct Stage {
  char keys[TILE * Keys::BYTES], values[TILE * Values::BYTES];
  unsigned scales[2][TILE];  // of keys, then of values
};

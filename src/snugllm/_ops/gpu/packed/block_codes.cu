// How a lane turns its part of a row into 16-bit floats, for GGUF's types and for codes of 2 bits. It stands in for
// codes.cu, and follows weights.cu and bit_fields.cu.
//
// A group's scale and min are first worked out in float32. From there on a weight is made as weights.cu says,
// with the min as the addend of the last multiply-add.

template <class Entry, class Table> DEVICE Entry entry(const Table& table, unsigned run, int row) {
  return ((const Entry*)table[run])[row];
}

// IQ4's first eight levels are negative, and its last eight positive. These are their magnitudes, a byte each.
constexpr unsigned NEGATIVE_LEVELS[2] = {0x4153687f, 0x0a162331}, POSITIVE_LEVELS[2] = {0x26190d01, 0x71594535};

// The levels of the four codes in the low half of `codes`, each plus 128, as bytes. A code's top bit makes
// `pick_bytes` give a magnitude's sign in place of the magnitude, which is zero.
DEVICE unsigned iq4_levels(unsigned codes) {
  constexpr unsigned N0 = NEGATIVE_LEVELS[0], N1 = NEGATIVE_LEVELS[1], P0 = POSITIVE_LEVELS[0], P1 = POSITIVE_LEVELS[1];
  return 0x80808080 + pick_bytes(P0, P1, codes ^ 0x8888) - pick_bytes(N0, N1, codes);
}

struct Codes {
  static constexpr int SCALES = GROUP < LANE_CODES ? LANE_CODES / GROUP : 1;
  static constexpr bool SUBTRACTS_MIN = HAS_MINS || HAS_BLOCK_MINS, FROM_ZERO = SUBTRACTS_MIN || CODE == IQ3;
  static constexpr unsigned BASE = BFLOAT ? 0 : TWO_TO<10>;  // whose last bits a code becomes
  unsigned words[CODE == IQ3 ? 8 : 4];  // for IQ3, the magnitudes of four weights each
  unsigned high[2];
  unsigned scales[SCALES], mins[SCALES];
  unsigned factors[SCALES][2], offsets[SCALES][2];  // for a code in a byte's low bits, and in its high four

  __device__ __forceinline__ void load(const WeightTile& tile, int row, int unit) {
    const unsigned column = unit * LANE_CODES;
    if (NARROW) {
      for (int i = 0; i < 2; i++) words[i] = entry<unsigned>(tile.narrow_codes, 2 * unit + i, row);
    } else {
      const uint4 codes = tile.codes[WeightTile::place(row, unit)];
      words[0] = codes.x, words[1] = codes.y, words[2] = codes.z, words[3] = codes.w;
    }
#pragma unroll
    for (int i = 0; i < HIGH_WIDTH; i++) high[i] = entry<unsigned>(tile.high_bits, HIGH_WIDTH * unit + i, row);
#pragma unroll
    for (int i = 0; i < SCALES; i++) prepare_group(i, tile, row, column / GROUP + i, column / BLOCK);
    if (CODE == IQ3) look_up_points(tile, entry<unsigned short>(tile.scales, unit, row) >> 8);
  }

  __device__ __forceinline__ void prepare_group(int i, const WeightTile& tile, int row, unsigned group, unsigned block) {
    float scale = 1, least = 0;
    if (HAS_BLOCK_SCALES) {
      const int own = CODE == IQ3 ? entry<unsigned short>(tile.scales, group, row) & 255 : entry<signed char>(tile.scales, group, row);
      const bool shares_byte = HAS_BLOCK_MINS && !HAS_MINS;
      scale = float(shares_byte ? own & 15 : own) * widen<false>(entry<unsigned short>(tile.block_scales, block, row));
      if (HAS_BLOCK_MINS)
        least = float(shares_byte ? own >> 4 & 15 : entry<signed char>(tile.mins, group, row)) *
                widen<false>(entry<unsigned short>(tile.block_mins, block, row));
    } else if (HAS_SCALES) {
      scale = widen<BFLOAT_SCALES>(entry<unsigned short>(tile.scales, group, row));
      if (HAS_MINS) least = widen<false>(entry<unsigned short>(tile.mins, group, row));
    }
    const unsigned both = pack<BFLOAT>(scale, least);
    scales[i] = twice(both);
    mins[i] = SUBTRACTS_MIN ? times(twice(both >> 16), TWO_TO<BFLOAT ? -33 : 0> | SIGNS) : SIGNS;
    prepare_integers(i, HAS_ZEROS ? entry<unsigned char>(tile.zeros, group, row) : FROM_ZERO ? 0 : 1 << MIDPOINT_BITS);
  }

  __device__ __forceinline__ void prepare_integers(int i, unsigned short zero) {
    if constexpr (BFLOAT) {
      const auto scaled = [&](unsigned x) { return ONE_FMA ? times(scales[i], x) : x; };
      factors[i][0] = scaled(TWO_TO<100>);
      factors[i][1] = scaled(TWO_TO<96>);
      offsets[i][0] = offsets[i][1] = HAS_ZEROS ? times(twice(zero), TWO_TO<100> | SIGNS)
                                    : FROM_ZERO ? mins[i] : scaled(TWO_TO<MIDPOINT_BITS - 33> | SIGNS);
    } else {
      factors[i][0] = TWO_TO<0>, offsets[i][0] = (TWO_TO<10> | SIGNS) + twice(zero);
      factors[i][1] = TWO_TO<-4>, offsets[i][1] = (TWO_TO<6> | SIGNS) + twice(zero) * 16;
    }
  }

  // The product moves four inverted ninth bits to the tops of its bytes. `pick_bytes` extends one as a sign, which
  // gives the code less 256.
  __device__ __forceinline__ void look_up_points(const WeightTile& tile, unsigned ninth_bits) {
    const unsigned codes[2] = {words[0], words[1]};
#pragma unroll
    for (int i = 0; i < (CODE == IQ3 ? 8 : 0); i++) {
      const unsigned spread = (255 - ninth_bits) * (i < 4 ? 0x80402010 : 0x08040201);
      const int centred = pick_bytes(codes[i / 4], spread, (15 - i % 4) * 0x1110 + i % 4);
      words[i] = *(const unsigned*)(tile.codebook + 1024 + centred * 4);
    }
  }

  // Weights 2i and 2i + 1.
  __device__ __forceinline__ unsigned pair(int i) const {
    const int group = 2 * i * SCALES / LANE_CODES;
    unsigned codes, place = 0;
    if constexpr (CODE == IQ3 && BFLOAT) {
      codes = signed_pair(words[i / 2], high[0], i);
    } else if constexpr (CODE == UINT8 || CODE == IQ3) {
      codes = __byte_perm(words[i / 2], BASE, i % 2 ? 0x5352 : 0x5150);
    } else if constexpr (CODE == IQ4) {
      codes = __byte_perm(iq4_levels(__byte_perm(words[i / 4], 0, i / 2 % 2 ? 0x4431 : 0x4420)), BASE, i % 2 ? 0x5351 : 0x5250);
    } else {
      const Fields fields = fields_of<NARROW ? 2 : 4>(words, high, i);
      codes = mask_into(fields.bits, fields.mask, BASE), place = fields.place;
    }
    unsigned x = fma_pairs<BFLOAT>(codes, factors[group][place], offsets[group][place]);
    if (HAS_SCALES && !ONE_FMA) x = fma_pairs<BFLOAT>(x, scales[group], mins[group]);
    return CODE == IQ3 && !BFLOAT ? x ^ (high[0] << (15 - i % 4 * 4 - i / 4) & SIGNS) : x;
  }
};

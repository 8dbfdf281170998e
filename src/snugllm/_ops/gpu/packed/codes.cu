// How a lane turns 16 bytes of a row into 16-bit floats. It follows weights.cu.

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

// How a lane turns 16 bytes of a row into 16-bit floats, where a code picks one of 16 levels. It stands in for
// codes.cu, and follows weights.cu. problem.py supplies the levels' low and high bytes, four to a word.

// A table's entries for the four codes in the low half of `codes`. One permutation picks among only eight bytes.
DEVICE unsigned look_up(unsigned codes, unsigned first, unsigned second, unsigned third, unsigned fourth) {
  const unsigned within = codes & 0x7777, halves = mask_into(codes >> 1, 0x4444, 0x3210);
  return pick_bytes(pick_bytes(first, second, within), pick_bytes(third, fourth, within), halves);
}

struct Codes {
  static constexpr int SCALES = GROUP < LANE_CODES ? LANE_CODES / GROUP : 1;
  unsigned words[4];
  unsigned scales[SCALES];

  __device__ __forceinline__ void load(const WeightTile& tile, int row, int unit) {
    const uint4 codes = tile.codes[WeightTile::place(row, unit)];
    words[0] = codes.x, words[1] = codes.y, words[2] = codes.z, words[3] = codes.w;
#pragma unroll
    for (int i = 0; i < SCALES; i++)
      scales[i] = twice(((const unsigned short*)tile.scales[unsigned(unit * LANE_CODES) / GROUP + i])[row]);
  }

  // Weights 2i and 2i + 1. Two neighbouring pairs share their look-ups.
  __device__ __forceinline__ unsigned pair(int i) const {
    const unsigned codes = __byte_perm(words[i / 4], 0, i / 2 % 2 ? 0x4431 : 0x4420);
    const unsigned low = look_up(codes, LOW_0, LOW_1, LOW_2, LOW_3), high = look_up(codes, HIGH_0, HIGH_1, HIGH_2, HIGH_3);
    return times(__byte_perm(low, high, i % 2 ? 0x7351 : 0x6240), scales[2 * i * SCALES / LANE_CODES]);
  }
};

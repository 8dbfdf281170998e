// Finds the codes of a lane's 32 columns among their words and their high bits (see packed.py). It needs no tile, so
// block_codes.cu and narrow.cu share it. Shifts and merges serve several pairs each, and the compiler makes each once.

DEVICE unsigned moved_up(unsigned word, int distance) { return distance < 0 ? word >> -distance : word << distance; }

// Two neighbouring codes, each in the low byte of a half. `place` is 1 if they start at its fifth bit.
struct Fields { unsigned bits, mask, place; };

// Codes 2i and 2i + 1. High bits first join their low ones in nibbles or bytes, a whole word at a time.
template <int BITS> DEVICE Fields fields_of(const unsigned* words, const unsigned* high, int i) {
  constexpr bool IN_BYTES = BITS + HIGH_WIDTH > 4;
  const int run = i / 4, down = IN_BYTES ? i % 2 * 4 : 0;
  const unsigned place = IN_BYTES ? 0 : i % 2;
  unsigned whole = words[run * BITS / 4] >> (run * BITS % 4 + down);
  if (HIGH_WIDTH) {
    const unsigned top = moved_up(high[run * HIGH_WIDTH / 4], BITS - run * HIGH_WIDTH % 4 - down);
    whole = select_bits(whole, IN_BYTES ? 0x0f0f0f0f : 0x33333333, top);
  }
  return {whole >> i / 2 % 2 * 8, ((1u << (BITS + HIGH_WIDTH)) - 1) * 0x10001 << 4 * place, place};
}

// IQ3 weights 2i and 2i + 1 as subnormal floats: a byte of their point under a byte with just their sign.
DEVICE unsigned signed_pair(unsigned point, unsigned signs, int i) {
  const unsigned tops = signs << (7 - i % 2 * 4 - i / 4) & 0x80808080;
  return __byte_perm(point, tops, 0x6140 + i % 2 * 0x0202 + i / 2 % 2 * 0x1010);
}

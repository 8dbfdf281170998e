// What scratch.py does, for integer codes in rows of 256 dims, at the rate of Hopper's memory. For that it works on pairs
// of float16, and the tensor cores turn ROTATED rows back: seen as a 16 x 16 matrix X, a row becomes H X H.
//
// float16 has neither the range for every row, nor the bits for one far off centre. But the change of basis is linear,
// so only the centred codes go through it, and a row of ones. The row's step and centre then apply in float32.
//
// A block takes one head's keys or values of a tile. A warp takes ROWS tokens, and each lane eight dims of them all.
//
// cuda_unpack.py lists the files before this one, and supplies the constants in capitals that are not defined.

constexpr int DIM = 256, ROWS = TILE / WARPS, BATCH = 4, PANEL_BYTES = TILE * 128, SIDE_BYTES = TILE * DIM * 2;

static_assert(ROWS % 8 == 0 && ROWS <= 32, "a warp takes whole turns of the swizzle, and has a lane for each row");

constexpr unsigned ONES = 0x3c003c00, MINUS_1024 = 0xe400e400;

struct alignas(16) Dims { float at[8]; };
struct alignas(16) Pairs { unsigned at[4]; };  // the same, in 16 bits
struct Store { const char *codes, *scales; const int* table; };  // see layout.py

DEVICE int middle_code(int bits) { return 1 << bits - 1; }

// Each lane finds one of the warp's rows, and tells the others.
struct Row {
  unsigned long long codes;
  float step, centre;  // a value is `(code - middle_code(bits)) * step + centre`

  // `index` counts the layer's rows in the slab: [head][side][token].
  __device__ __forceinline__ Row(const Store& store, long long slab_offset, int index, int bits) {
    const int bytes = DIM * bits / 8;
    const char* first = store.codes + slab_offset + index * bytes;
    prefetch_word(first);
    if (bits != 4) prefetch_word(first + bytes - 4);  // the row may span two lines
    codes = (unsigned long long)first;
    const unsigned scale = ((const unsigned*)(store.scales + slab_offset))[index];
    step = widen<true>(scale), centre = widen<true>(scale >> 16) + middle_code(bits) * step;
  }
};

// A lane's eight codes. With 3 bits, four lanes share three words: `to_bytes` makes the fourth from their spare bits.
DEVICE uint2 fetch(unsigned long long row, bool bytes) {
  const int lane = threadIdx.x % 32, piece = BITS == 3 ? lane / 4 * 3 + min(lane % 4, 2) : lane;
  return bytes ? __ldcs((const uint2*)row + lane) : uint2{__ldcs((const unsigned*)row + piece), 0};
}

// Codes of 4 or 3 bits, as a byte each. See `CacheFormat`.
DEVICE uint2 to_bytes(unsigned nibbles) {
  if (BITS == 3) {
    const int piece = threadIdx.x % 4;
    unsigned last = (nibbles & 0x88888888) >> (3 - piece);
    for (int distance = 1; distance < 4; distance *= 2) last |= __shfl_xor_sync(ALL_LANES, last, distance);
    nibbles = (piece == 3 ? last : nibbles) & 0x77777777;
  }
  const unsigned even = nibbles & 0x0f0f0f0f, odd = nibbles >> 4 & 0x0f0f0f0f;
  return {__byte_perm(even, odd, 0x5140), __byte_perm(even, odd, 0x7362)};
}

DEVICE Pairs centred(uint2 bytes, int bits) {
  Pairs x;
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const unsigned plus_1024 = __byte_perm(i < 2 ? bytes.x : bytes.y, 0x64, i % 2 ? 0x4342 : 0x4140);
    x.at[i] = fma_pairs<false>(plus_1024, ONES, MINUS_1024 + middle_code(bits) * 0x10001);
  }
  return x;
}

// A product with ones adds up each quad's numbers, and deals the sums out to every quad. So two add up the warp's.
DEVICE unsigned sum_over_warp(unsigned pair) {
  for (int i = 0; i < 2; i++) pair = mma_halves({ONES, ONES, ONES, ONES}, {pair, 0}).x;
  return pair;
}

DEVICE void reflect(Pairs& x, const Pairs& householder) {
  unsigned dot = 0;
  for (int i = 0; i < 4; i++) dot = fma_pairs<false>(x.at[i], householder.at[i], dot);
  const unsigned minus_dot = sum_over_warp(dot) ^ 0x80008000;
  for (int i = 0; i < 4; i++) x.at[i] = fma_pairs<false>(minus_dot, householder.at[i], x.at[i]);
}

// The 16 x 16 Hadamard matrix H, as the left operand of `mma`.
struct Hadamard {
  unsigned pairs[4];

  __device__ __forceinline__ Hadamard() {
    for (int i = 0; i < 4; i++) {
      const int row = threadIdx.x % 32 / 4 + i % 2 * 8, column = threadIdx.x % 4 * 2 + i / 2 * 8;
      pairs[i] = pack<false>(__popc(row & column) % 2 ? -1 : 1, __popc(row & column + 1) % 2 ? -1 : 1);
    }
  }

  // A result that comes back as the right operand is transposed. So the first products give H X^T, and the next H X H.
  __device__ __forceinline__ Dims operator()(const Pairs& x) const {
    const uint2 left = mma_halves(pairs, {x.at[0], x.at[2]}), right = mma_halves(pairs, {x.at[1], x.at[3]});
    Dims y = {};
    mma<false>(*(float(*)[4])y.at, pairs, {left.x, right.x});
    mma<false>(*(float(*)[4])(y.at + 4), pairs, {left.y, right.y});
    return y;
  }
};

DEVICE Dims to_floats(const Pairs& x) {
  Dims y;
  for (int i = 0; i < 8; i++) y.at[i] = widen<false>(x.at[i / 2] >> i % 2 * 16);
  return y;
}

template <bool BFLOAT> DEVICE Pairs narrow(Dims x) {
  Pairs y;
  for (int i = 0; i < 4; i++) y.at[i] = pack_finite<BFLOAT>(x.at[2 * i], x.at[2 * i + 1]);
  return y;
}

// A lane's share of a head's basis. See `LayerCache`.
struct Basis {
  Hadamard hadamard;
  Pairs householder;
  Dims factors, ones;  // what a row of ones becomes

  __device__ __forceinline__ explicit Basis(const Dims* head) {
    const int lane = threadIdx.x % 32;
    householder = narrow<false>(head[DIM / 8 + lane]), factors = head[lane], ones = turn_back({ONES, ONES, ONES, ONES});
    for (int i = 0; i < 8; i++) {
      if (ROTATED) factors.at[i] *= rotation_factor(8 * lane + i, DIM);
      ones.at[i] *= factors.at[i];
    }
  }

  __device__ __forceinline__ Dims turn_back(Pairs x) const {
    reflect(x, householder);
    return ROTATED ? hadamard(x) : to_floats(x);
  }

  __device__ __forceinline__ Dims from_stored(const Pairs& codes, float step, float centre) const {
    Dims x = turn_back(codes);
    for (int i = 0; i < 8; i++) x.at[i] = x.at[i] * factors.at[i] * step + ones.at[i] * centre;
    return x;
  }
};

// `panel` is where the warp's first row begins in this lane's panel.
template <bool BFLOAT> DEVICE void unpack_rows(const Row& own, unsigned precise_rows, const Basis& basis, char* panel) {
  const auto has_bytes = [&](int row) { return BITS == 8 || precise_rows >> row & 1; };
#pragma unroll 1
  for (int first = 0; first < ROWS; first += BATCH) {
    uint2 codes[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; i++) codes[i] = fetch(__shfl_sync(ALL_LANES, own.codes, first + i), has_bytes(first + i));
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      const int row = first + i;
      const Pairs stored = centred(has_bytes(row) ? codes[i] : to_bytes(codes[i].x), has_bytes(row) ? 8 : BITS);
      const Dims x = basis.from_stored(stored, __shfl_sync(ALL_LANES, own.step, row), __shfl_sync(ALL_LANES, own.centre, row));
      *(Pairs*)(panel + row * 128 + (threadIdx.x ^ row) % 8 * 16) = narrow<BFLOAT>(x);
    }
  }
}

KERNEL(32 * WARPS, 6)
unpack_tiles(const Tile* tiles, char* scratch, const Dims* key_bases, const Dims* value_bases, int first_head, int tile_count,
             int slab_bytes, Store main, int table_stride, int slab_tokens, Store precise, int precise_table_stride,
             int precise_slab_tokens) {
  const int lane = threadIdx.x % 32, first_token = threadIdx.x / 32 * ROWS;
  const int side = blockIdx.x % 2, head = first_head + blockIdx.x / 2 / tile_count;
  const Basis basis((side ? value_bases : key_bases) + head * 2 * DIM / 8);
  await_inputs_alone();  // so the flash kernel may read its queries meanwhile

  const Tile tile = tiles[blockIdx.x / 2 % tile_count];
  const int wanted = tile.first + first_token + lane % ROWS, position = min(wanted, tile.end - 1);
  const bool is_precise = RECENT && (position < SINK_TOKENS || position > tile.chunk_start - RECENT);
  const Store store = is_precise ? precise : main;
  const int tokens = is_precise ? precise_slab_tokens : slab_tokens;
  const long long slab = store.table[(long long)tile.slot * (is_precise ? precise_table_stride : table_stride) + position / tokens];
  Row own(store, slab * slab_bytes, (head * 2 + side) * tokens + position % tokens, is_precise ? 8 : BITS);
  if (wanted >= tile.end) own.step = own.centre = 0;  // tokens past the context's end become zeros
  const unsigned precise_rows = RECENT ? __ballot_sync(ALL_LANES, is_precise) : 0;

  char* panel = scratch + (long long)blockIdx.x * SIDE_BYTES + lane / 8 * PANEL_BYTES + first_token * 128;
  if (BFLOAT_VALUES && side) unpack_rows<true>(own, precise_rows, basis, panel);
  else unpack_rows<false>(own, precise_rows, basis, panel);
}

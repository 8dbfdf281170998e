// Decode attention, straight from the slabs. A thread takes one KV head of one row, and keeps a running softmax
// over tiles of tokens. Everything is in the stored basis.

#include <string.h>

#include "lanes.h"

enum { TILE = LANES, ONE_AS_BITS = 0x3F800000 };  // a tile never straddles two slabs
enum Code { FLOAT32, BFLOAT16, FLOAT16, E4M3, E5M2, UINT8, UINT4 };  // in the order of cache_formats.py

// One side of a LayerCache. Strides are in bytes.
typedef struct {
    const uint8_t *codes, *scales;
    int64_t slab, head, token, scale_slab, scale_head, dims;
} Side;

// decode.py declares the same fields.
typedef struct {
    Side keys, values;
    const int32_t *table;
    const float *float_of_code;  // the value of every code of a narrow float
    int64_t columns, slab_tokens, window, kv_heads, code, compact;
} Cache;

static float float_of_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static const uint8_t *codes_at(const Side *side, int64_t slab, int64_t head, int64_t token) {
    return side->codes + slab * side->slab + head * side->head + token * side->token;
}

// A row's values: in place if they are float32, or else unpacked into `room`. CacheFormat defines the codes.
__attribute__((noinline)) static const Lanes *read_row(
    const Cache *cache, const Side *side, int64_t slab, int64_t head, int64_t token, float *restrict room
) {
    const uint8_t *codes = codes_at(side, slab, head, token);
    if (cache->code == FLOAT32) return (const Lanes *)codes;

    const uint16_t *halves = (const uint16_t *)codes;
    const uint32_t *scales = (const uint32_t *)(side->scales + slab * side->scale_slab + head * side->scale_head);
    const uint32_t scale = side->scales ? scales[token] : ONE_AS_BITS;
    const float step = float_of_bits(scale << 16), low = float_of_bits(scale & 0xFFFF0000);
    const int64_t dims = side->dims;
    switch (cache->code) {
    case BFLOAT16:
        for (int64_t d = 0; d < dims; d++) room[d] = float_of_bits((uint32_t)halves[d] << 16);
        break;
    case FLOAT16:
        for (int64_t d = 0; d < dims; d++) room[d] = cache->float_of_code[halves[d]];
        break;
    case E4M3:
    case E5M2:
        for (int64_t d = 0; d < dims; d++) room[d] = cache->float_of_code[codes[d]] * float_of_bits(scale);
        break;
    case UINT8:
        for (int64_t d = 0; d < dims; d++) room[d] = codes[d] * step + low;
        break;
    case UINT4:
        for (int64_t d = 0; d < dims / 2; d++) {
            room[2 * d] = (codes[d] & 15) * step + low;
            room[2 * d + 1] = (codes[d] >> 4) * step + low;
        }
    }
    return (const Lanes *)room;
}

static void prefetch_tile(const Side *side, int64_t slab, int64_t head, int64_t token) {
    const uint8_t *codes = codes_at(side, slab, head, token);
    for (int64_t byte = 0; byte < TILE * side->token; byte += 64) __builtin_prefetch(codes + byte);
}

// The sums of neighbouring lanes: a's, and then b's.
static Lanes pair_sums(Lanes a, Lanes b) {
    const Integers even = LANE * 2;
    return __builtin_shuffle(a, b, even) + __builtin_shuffle(a, b, even + 1);
}

// Lane t is the query's product with row t.
static Lanes products(const Lanes *query, const Lanes *rows[TILE], int64_t dims) {
    Lanes sums[TILE] = {0};
    for (int64_t d = 0; d < dims / LANES; d++)
        for (int t = 0; t < TILE; t++) sums[t] += query[d] * rows[t][d];
    for (int count = TILE / 2; count; count /= 2)
        for (int t = 0; t < count; t++) sums[t] = pair_sums(sums[2 * t], sums[2 * t + 1]);
    return sums[0];
}

static void attend_head(
    const Cache *cache, int64_t slot, int end, int64_t head, const float *queries, int group, float scale, float *out
) {
    const int64_t key_dims = cache->keys.dims, dims = cache->values.dims;
    const int64_t query_dims = key_dims + (cache->compact ? dims : 0);
    const int first = cache->window && end > cache->window ? end - cache->window : 0, tokens = cache->slab_tokens;
    const int32_t *slabs = cache->table + slot * cache->columns;
    float key_room[TILE][key_dims], value_room[TILE][dims], peaks[group];
    Lanes totals[group];
    for (int q = 0; q < group; q++) peaks[q] = -INFINITY, totals[q] = (Lanes){0};
    memset(out, 0, group * dims * sizeof(float));

    for (int at = first / TILE * TILE; at < end; at += TILE) {
        if (at + TILE < end) {
            prefetch_tile(&cache->keys, slabs[(at + TILE) / tokens], head, (at + TILE) % tokens);
            prefetch_tile(&cache->values, slabs[(at + TILE) / tokens], head, (at + TILE) % tokens);
        }
        // Rows outside the context may never have been written. Their lanes repeat a real row, and weigh nothing.
        const Integers visible = (at + LANE >= first) & (at + LANE < end);
        const Lanes *keys[TILE], *values[TILE];
        for (int t = 0; t < TILE; t++) {
            const int token = at % tokens + (visible[t] ? t : at < first ? first - at : 0);
            keys[t] = read_row(cache, &cache->keys, slabs[at / tokens], head, token, key_room[t]);
            values[t] = read_row(cache, &cache->values, slabs[at / tokens], head, token, value_room[t]);
        }

        for (int q = 0; q < group; q++) {
            const Lanes *query = (const Lanes *)(queries + q * query_dims);
            Lanes scores = products(query, keys, key_dims), *sums = (Lanes *)(out + q * dims);
            if (cache->compact) scores += products(query + key_dims / LANES, values, dims);
            scores *= scale * (float)M_LOG2E;
            float peak = peaks[q];
            for (int t = 0; t < TILE; t++) peak = scores[t] > peak ? scores[t] : peak;
            const Lanes weights = where(visible, power_of_two(scores - peak), (Lanes){0});
            const float kept = peak == peaks[q] ? 1 : exp2f(peaks[q] - peak);
            peaks[q] = peak;
            totals[q] = totals[q] * kept + weights;
            for (int64_t d = 0; d < dims / LANES; d++) {
                Lanes sum = sums[d] * kept;
                for (int t = 0; t < TILE; t++) sum += weights[t] * values[t][d];
                sums[d] = sum;
            }
        }
    }

    for (int q = 0; q < group; q++) {
        const float total = lane_sum(totals[q]);
        for (int64_t d = 0; d < dims; d++) out[q * dims + d] /= total;
    }
}

// queries: [rows, kv heads, group, key dims, and then value dims if compact]. out: [rows, kv heads, group, value dims].
void decode(
    const Cache *cache, const int32_t *slots, const int32_t *positions, int rows, const float *queries, int group,
    float scale, float *out, int threads
) {
    const int64_t dims = cache->values.dims, query_dims = cache->keys.dims + (cache->compact ? dims : 0);
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (int64_t item = 0; item < rows * cache->kv_heads; item++) {
        const int64_t row = item / cache->kv_heads;
        attend_head(
            cache, slots[row], positions[row] + 1, item % cache->kv_heads, queries + item * group * query_dims, group,
            scale, out + item * group * dims
        );
    }
}

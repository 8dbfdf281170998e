// Decode attention, straight from the slabs. A thread takes one KV head for a run of rows: a token and its drafts.
// It unpacks each tile of tokens once, and keeps a running softmax for every query. All is in the stored basis.

#include <string.h>

#include "lanes.h"

enum { TILE = LANES, ONE_AS_BITS = 0x3F800000 };  // a tile never straddles two slabs
enum Code { FLOAT32, BFLOAT16, FLOAT16, E4M3, E5M2, UINT8, UINT4, UINT3 };  // in the order of cache_formats.py

// One side of a LayerCache. Strides are in bytes.
typedef struct {
    const uint8_t *codes, *scales;
    int64_t slab, head, token, scale_slab, scale_head, dims;
} Side;

// decode.py declares the same fields.
typedef struct Cache {
    Side keys, values;
    const int32_t *table;
    const float *float_of_code;  // the value of every code of a narrow float
    const struct Cache *precise;  // the copies of the sinks and the recent tokens, or null
    int64_t columns, slab_tokens, window, kv_heads, code, compact, sink_tokens, recent_tokens;
} Cache;

static float float_of_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static const uint8_t *codes_at(const Side *side, int64_t slab, int64_t head, int64_t token) {
    return side->codes + slab * side->slab + head * side->head + token * side->token;
}

// A row of 3-bit codes, with a nibble for each.
static const uint8_t *unfolded(const uint8_t *codes, int64_t dims, uint32_t *nibbles) {
    for (int64_t group = 0; group < dims / 32; group++) {
        const uint32_t *pieces = (const uint32_t *)codes + 3 * group;
        uint32_t last = 0;
        for (int k = 0; k < 3; k++) {
            nibbles[4 * group + k] = pieces[k] & 0x77777777;
            last |= (pieces[k] >> 3 & 0x11111111) << k;
        }
        nibbles[4 * group + 3] = last;
    }
    return (const uint8_t *)nibbles;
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
    uint32_t nibbles[dims / 8];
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
    case UINT3:
        codes = unfolded(codes, dims, nibbles);  // and on, as 4 bits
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

// One KV head of one run. Query q is head `q % group` of row `q / group`.
typedef struct {
    const Cache *cache;
    int64_t slot, head;
    int position, rows, group;
    float scale;
    const float *queries;
    float *out, *peaks;
    Lanes *totals;
} Job;

// Where a query lies in `queries` and in `out`, counted in heads.
static int64_t place_of(const Job *job, int q) {
    return q / job->group * job->cache->kv_heads * job->group + q % job->group;
}

// Which tokens of the tile at `at` a row reads from `store`: the cache, or its precise copies.
static Integers visible_to(const Job *job, int row, const Cache *store, int at) {
    const Cache *cache = job->cache;
    const Integers tokens = at + LANE, ages = job->position + row - tokens;
    const Integers visible = (ages >= 0) & (ages < (cache->window ? (int)cache->window : INT32_MAX));
    if (!cache->precise) return visible;
    const Integers precise = (ages < (int)cache->recent_tokens) | (tokens < (int)cache->sink_tokens);
    return visible & (store == cache ? ~precise : precise);
}

static void add_tile(const Job *job, int q, const Lanes *keys[TILE], const Lanes *values[TILE], Integers visible) {
    const int64_t key_dims = job->cache->keys.dims, dims = job->cache->values.dims, compact = job->cache->compact;
    const Lanes *query = (const Lanes *)(job->queries + place_of(job, q) * (key_dims + compact * dims));
    Lanes scores = products(query, keys, key_dims), *sums = (Lanes *)(job->out + place_of(job, q) * dims);
    if (compact) scores += products(query + key_dims / LANES, values, dims);
    scores *= job->scale * (float)M_LOG2E;
    float peak = job->peaks[q];
    for (int t = 0; t < TILE; t++) peak = visible[t] && scores[t] > peak ? scores[t] : peak;
    const Lanes weights = where(visible, power_of_two(scores - peak), (Lanes){0});
    const float kept = peak == job->peaks[q] ? 1 : exp2f(job->peaks[q] - peak);
    job->peaks[q] = peak;
    job->totals[q] = job->totals[q] * kept + weights;
    for (int64_t d = 0; d < dims / LANES; d++) {
        Lanes sum = sums[d] * kept;
        for (int t = 0; t < TILE; t++) sum += weights[t] * values[t][d];
        sums[d] = sum;
    }
}

static void attend_tokens(const Job *job, const Cache *store, int first, int end) {
    const int32_t *slabs = store->table + job->slot * store->columns;
    const int tokens = store->slab_tokens;
    float key_room[TILE][store->keys.dims], value_room[TILE][store->values.dims];
    for (int at = first / TILE * TILE; first < end && at < end; at += TILE) {
        if (at + TILE < end) {
            prefetch_tile(&store->keys, slabs[(at + TILE) / tokens], job->head, (at + TILE) % tokens);
            prefetch_tile(&store->values, slabs[(at + TILE) / tokens], job->head, (at + TILE) % tokens);
        }
        // Tokens outside the range may never have been written. Their lanes repeat a real one, and weigh nothing.
        const Integers inside = (at + LANE >= first) & (at + LANE < end);
        const Lanes *keys[TILE], *values[TILE];
        for (int t = 0; t < TILE; t++) {
            const int token = at % tokens + (inside[t] ? t : at < first ? first - at : 0);
            keys[t] = read_row(store, &store->keys, slabs[at / tokens], job->head, token, key_room[t]);
            values[t] = read_row(store, &store->values, slabs[at / tokens], job->head, token, value_room[t]);
        }
        for (int row = 0; row < job->rows; row++) {
            const Integers visible = inside & visible_to(job, row, store, at);
            for (int q = row * job->group; q < (row + 1) * job->group; q++) add_tile(job, q, keys, values, visible);
        }
    }
}

static int larger(int a, int b) { return a > b ? a : b; }

static void attend_head(const Job *job) {
    const Cache *cache = job->cache;
    const int64_t dims = cache->values.dims, queries = job->rows * job->group;
    for (int q = 0; q < queries; q++) {
        job->peaks[q] = -INFINITY;
        job->totals[q] = (Lanes){0};
        memset(job->out + place_of(job, q) * dims, 0, dims * sizeof(float));
    }
    const int first = cache->window ? larger(job->position + 1 - cache->window, 0) : 0, end = job->position + job->rows;
    if (cache->precise) {
        const int sinks = cache->sink_tokens, after_sinks = larger(first, sinks);
        attend_tokens(job, cache->precise, first, end < sinks ? end : sinks);
        attend_tokens(job, cache, after_sinks, end - cache->recent_tokens);
        attend_tokens(job, cache->precise, larger(after_sinks, job->position + 1 - cache->recent_tokens), end);
    } else {
        attend_tokens(job, cache, first, end);
    }
    for (int q = 0; q < queries; q++) {
        const float total = lane_sum(job->totals[q]);
        for (int64_t d = 0; d < dims; d++) job->out[place_of(job, q) * dims + d] /= total;
    }
}

// queries: [rows, kv heads, group, key dims, and then value dims if compact]. out: [rows, kv heads, group, value dims].
void decode(
    const Cache *cache, const int32_t *slots, const int32_t *positions, int rows, int query_len, const float *queries,
    int group, float scale, float *out, int threads
) {
    const int64_t dims = cache->values.dims, query_dims = cache->keys.dims + cache->compact * dims;
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (int64_t item = 0; item < rows / query_len * cache->kv_heads; item++) {
        const int64_t row = item / cache->kv_heads * query_len, head = item % cache->kv_heads;
        const int64_t first_query = (row * cache->kv_heads + head) * group;
        float peaks[query_len * group];
        Lanes totals[query_len * group];
        attend_head(&(Job){
            cache, slots[row], head, positions[row], query_len, group, scale, queries + first_query * query_dims,
            out + first_query * dims, peaks, totals,
        });
    }
}

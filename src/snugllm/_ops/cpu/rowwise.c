// The steps between matrix products, each in one pass. Widths are multiples of LANES.

#include "lanes.h"

enum { WORTH_THREADS = 1 << 14 };  // values

// Each head of each row is normalised if there is a weight, and then turned by the rope table, [rows, 2, pairs].
void norm_and_turn(
    const float *x, int64_t row_stride, int64_t rows, int heads, int dims, const float *weight, float eps,
    const float *table, int pairs, int distance, float *out, int threads
) {
#pragma omp parallel for num_threads(threads) if (rows * heads * dims > WORTH_THREADS)
    for (int64_t item = 0; item < rows * heads; item++) {
        const int64_t row = item / heads;
        const Lanes *from = (const Lanes *)(x + row * row_stride + item % heads * dims);
        Lanes *to = (Lanes *)(out + item * dims), squares = {0};
        if (weight) {
            for (int d = 0; d < dims / LANES; d++) squares += from[d] * from[d];
            const float factor = 1 / sqrtf(lane_sum(squares) / dims + eps);
            for (int d = 0; d < dims / LANES; d++) to[d] = from[d] * factor * ((const Lanes *)weight)[d];
        } else {
            for (int d = 0; d < dims / LANES; d++) to[d] = from[d];
        }

        float *first = out + item * dims, *second = first + distance;
#pragma omp simd
        for (int pair = 0; pair < pairs; pair++) {
            const float cos = table[2 * row * pairs + pair], sin = table[(2 * row + 1) * pairs + pair];
            const float a = first[pair], b = second[pair];
            first[pair] = a * cos - b * sin;
            second[pair] = b * cos + a * sin;
        }
    }
}

// activation(gate) * up, from rows that hold the gate and then up. Both activations have the form
// x * sigmoid(linear * x + cubic * x ** 3).
void gated_product(
    const Lanes *gate_up, int64_t rows, int width, float linear, float cubic, Lanes *out, int threads
) {
    const int64_t runs = width / LANES;
#pragma omp parallel for num_threads(threads) if (rows * width > WORTH_THREADS)
    for (int64_t row = 0; row < rows; row++) {
        for (int64_t run = 0; run < runs; run++) {
            const Lanes x = gate_up[2 * row * runs + run], up = gate_up[(2 * row + 1) * runs + run];
            const Lanes odds = x * (linear + cubic * x * x) * (float)M_LOG2E;
            const Lanes small = power_of_two(where(odds < 0, odds, -odds));
            out[row * runs + run] = where(odds < 0, x * small, x) / (1 + small) * up;
        }
    }
}

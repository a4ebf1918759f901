// A float16 matrix product as the tensor cores are assumed to round it.
//
// They add `group` exact products to the running sum at once. Each of these terms is first cut,
// towards zero, to `bits` bits below the top of the largest; then the sum is cut to float32.

#include <stdint.h>

constexpr int WIDE = 16;
typedef float Floats __attribute__((vector_size(4 * WIDE), aligned(4)));
typedef int32_t Integers __attribute__((vector_size(4 * WIDE), aligned(4)));

#ifdef __x86_64__
#define FAST __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define FAST
#endif

// Adds the product to `result`.
// left is [height][depth], right is [width / WIDE][depth][WIDE], and result is [height][width].
extern "C" FAST void multiply(const float* left, const Floats* right, Floats* result, int height,
                              int width, int depth, int group, int bits) {
    for (int j = 0; j < width / WIDE; ++j, right += depth) {
        for (int64_t i = 0; i < height; ++i) {
            const float* row = left + i * depth;
            Floats sum = result[i * (width / WIDE) + j];
            for (int first = 0; first < depth; first += group) {
                Integers top = (Integers)sum & 0x7f800000;
                for (int k = first; k < first + group; ++k) {
                    const Integers exponent = (Integers)(row[k] * right[k]) & 0x7f800000;
                    top = exponent > top ? exponent : top;
                }
                top = top > 64 << 23 ? top : 64 << 23;
                const Integers quantum = top - ((bits - 1) << 23);
                const Floats inverse = (Floats)((254 << 23) - quantum);
                Integers total = __builtin_convertvector(sum * inverse, Integers);
                for (int k = first; k < first + group; ++k) {
                    total += __builtin_convertvector(row[k] * right[k] * inverse, Integers);
                }
                // Converting rounds to the nearest. Where that went outwards, step back.
                const Floats nearest = __builtin_convertvector(total, Floats);
                const Integers back = __builtin_convertvector(nearest, Integers);
                const Integers sign = total >> 31;
                const Integers outwards = (((total - back) ^ sign) - sign) >> 31;
                sum = (Floats)((Integers)nearest + outwards) * (Floats)quantum;
            }
            result[i * (width / WIDE) + j] = sum;
        }
    }
}

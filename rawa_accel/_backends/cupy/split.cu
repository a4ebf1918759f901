// Writes float32 points as TERMS runs of float16, for the tensor cores. A block takes one point.
//
// Run `low_term` holds the residual of rounding to float16. The others hold the rounded numbers.

extern "C" __global__ void __launch_bounds__(THREADS) split(
    const Real* __restrict__ points,  // [size][n_features]
    const Real* __restrict__ norms,   // [size] or longer
    Half* __restrict__ halves,        // [gridDim.x][TERMS][depth]
    Index size, Index n_features, Index depth, Index low_term) {
    const Index point = min_index(blockIdx.x, size - 1);  // The padding repeats the last point.
    const Real scale = 1 / get_float16_scale(norms[point]);
    halves += blockIdx.x * (TERMS * depth);
    for (Index k = threadIdx.x; k < depth; k += THREADS) {
        const Real scaled = k < n_features ? scale * points[point * n_features + k] : 0;
        const Half high = to_half(scaled), low = to_half(scaled - from_half(high));
        EACH(term, TERMS) halves[term * depth + k] = TERMS > 1 && term == low_term ? low : high;
    }
}

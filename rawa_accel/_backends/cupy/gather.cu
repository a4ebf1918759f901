// Adds up the partial sums that symmetric.cu made, in float64 and always in the same order.

extern "C" __global__ void __launch_bounds__(THREADS) gather(
    const Real* __restrict__ partial_sums,  // [tiles][patch_columns + patch_rows][CLASSES][side]
    double* __restrict__ result,            // [size][n_classes]
    Index size, Index side, Index height, Index n_classes, Index first_class) {
    const Index point = Index(blockIdx.x) * THREADS + threadIdx.x, m = blockIdx.y;
    if (point >= size) return;
    const Index band = point / side;
    const Index patch_columns = (side + WIDTH - 1) / WIDTH;
    const Index patch_rows = (side + height - 1) / height;

    double total = 0;
    for (Index other = 0; other * side < size; ++other) {
        const bool mirrored = other > band;
        const Index i = mirrored ? other : band, j = mirrored ? band : other;
        const Index tile = i * (i + 1) / 2 + j;
        const Index first = tile * (patch_columns + patch_rows) + (mirrored ? patch_columns : 0);
        const Real* sums = partial_sums + (first * CLASSES + m) * side + point % side;
        const int length = min_index(side, size - other * side), patch = mirrored ? height : WIDTH;
        const int n_patches = (length + patch - 1) / patch;
#pragma unroll 4
        for (int k = 0; k < n_patches; ++k) total += sums[k * CLASSES * side];
    }
    result[point * n_classes + first_class + m] = total;
}

// Turns a tile of dot products into kernel values, in place. A thread takes ROWS entries of one
// column at a time, so that several loads are in flight.

extern "C" __global__ void __launch_bounds__(THREADS) block(
    Real* __restrict__ tile,           // [height][width]
    const Real* __restrict__ a,        // [height][depth]
    const Real* __restrict__ a_norms,  // [height]
    const Real* __restrict__ b,        // [width][depth]
    const Real* __restrict__ b_norms,  // [width]
    Index height, Index width, Index depth) {
    const Index column = Index(blockIdx.x) * THREADS + threadIdx.x;
    if (!ballot_lanes(column < width)) return;  // Idle lanes of an active warp help to recompute.
    const Real b_norm = b_norms[min_index(column, width - 1)];
    for (Index first = blockIdx.y * ROWS; first < height; first += gridDim.y * ROWS) {
        const auto is_inside = [&](int r) { return column < width && first + r < height; };
        Real* entries = tile + first * width + column;
        Real squares[ROWS][1];
        EntryMask cancelled = 0;
        EACH(r, ROWS) {
            const Real a_norm = a_norms[min_index(first + r, height - 1)];
            const Real entry = is_inside(r) ? entries[r * width] : 0;
            squares[r][0] = a_norm - (unscale_dot<SCALED>(2, entry, a_norm, b_norm) - b_norm);
            if (is_inside(r) && squares[r][0] <= Real(CANCELLATION_RATIO) * (a_norm + b_norm)) {
                cancelled |= EntryMask(1) << r;
            }
        }
        if (DIRECT) {
            recompute_cancelled(squares, cancelled, [&](int lane, int r, int) {
                const Index other = column - threadIdx.x % WARP + lane;
                const Real* row = a + (first + r) * depth;
                return sum_squared_differences(row, 1, b + other * depth, 1, depth);
            });
        }
        EACH(r, ROWS) {
            const Real square = squares[r][0];
            const Real exponent = square < 0 ? 0 : -(ROOT ? sqrt(square) : square);
            const Real value = exponent >= Real(LOG_FLUSH_THRESHOLD) ? exp(exponent) : 0;
            if (is_inside(r)) entries[r * width] = value;
        }
    }
}

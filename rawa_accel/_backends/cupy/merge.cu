// Adds up, in float64, the partial sums that product.cu made for each run of centres.

extern "C" __global__ void __launch_bounds__(THREADS) merge(
    const Real* __restrict__ partial_sums,    // [n_runs][padded_classes][padded_queries]
    const Real* __restrict__ partial_maxima,  // [n_runs][padded_queries]
    const Real* __restrict__ query_norms,     // [padded_queries]
    double* __restrict__ scores,              // [n_queries][n_classes]
    double* __restrict__ log_scales,          // [n_queries]
    Index n_queries, Index padded_queries, Index n_classes, Index padded_classes, Index n_runs) {
    const Index entry = Index(blockIdx.x) * THREADS + threadIdx.x;
    const Index query = entry % n_queries, m = entry / n_queries;
    if (m >= n_classes) return;

    Real max_exponent = partial_maxima[query];
    for (Index run = 1; run < n_runs; ++run) {
        max_exponent = fmax(max_exponent, partial_maxima[run * padded_queries + query]);
    }
    double total = 0;
    for (Index run = 0; run < n_runs; ++run) {
        const double run_maximum = partial_maxima[run * padded_queries + query];
        const double factor = exp2(run_maximum - max_exponent);
        total += factor * partial_sums[(run * padded_classes + m) * padded_queries + query];
    }
    scores[query * n_classes + m] = total;
    if (m == 0) log_scales[query] = max_exponent / LOG2_E - (DIRECT ? 0 : query_norms[query]);
}

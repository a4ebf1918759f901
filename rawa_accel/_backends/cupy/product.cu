// k(queries, centres) * values without the kernel matrix.
//
// A block takes a tile of queries, a run of tiles of centres and CLASSES of the classes. A thread
// holds ROWS x COLUMNS exponents in registers. They have one of three sources: the coordinates, dot
// products that cuBLAS has made, or float16 copies of the points, which the tensor cores multiply.
//
// Exponents are in base 2. Unless DIRECT, the queries' own norms are left to merge.cu, and queries
// that are a source arrive multiplied by 2 * LOG2_E.
//
// Points and values have one row for each feature or class, padded to whole tiles. The float16
// copies come a tile at a time, in the order in which the lanes read them.

constexpr bool FROM_HALVES = SCALED && !FROM_GRAM, FROM_COORDINATES = !SCALED && !FROM_GRAM;

constexpr int SIDE = 16;  // The threads form a square.
constexpr int COLUMNS = 2 * LANES;
constexpr int TILE_QUERIES = SIDE * ROWS;
static_assert(TILE_CENTRES == SIDE * COLUMNS && THREADS == SIDE * SIDE, "the launch must agree");

// Sums are rescaled only when an exponent passes their base by this much, which is rare.
constexpr Real HEADROOM = 16;
constexpr Real LOWEST = Real(sizeof(Real) == 4 ? -3.4e38 : -1.7e308);

struct alignas(16) Shared {
    union {
        struct {
            Real queries[2][DEPTH][TILE_QUERIES];
            Real centres[2][DEPTH][TILE_CENTRES];
        } points;
        Real by_thread[SIDE][TILE_QUERIES + 1];
    };
    Real norms[2][1][TILE_CENTRES];
    Real values[2][CLASSES][TILE_CENTRES];
};

template <int HEIGHT, int WIDTH>
__device__ __forceinline__ void stage(Real (&to)[HEIGHT][WIDTH], const Real* from, Index stride) {
    constexpr int ACROSS = WIDTH / LANES, DOWN = THREADS / ACROSS;
    const int row = threadIdx.x / ACROSS, column = threadIdx.x % ACROSS * LANES;
#pragma unroll
    for (int first = 0; first < HEIGHT; first += DOWN) {
        if (first + DOWN <= HEIGHT || first + row < HEIGHT) {
            start_copy(&to[first + row][column], from + (first + row) * stride + column);
        }
    }
}

// The tensor cores need a warp of 8 rows of 4 lanes. Otherwise lanes 1 apart share centres and
// lanes 2 apart share queries, so that their loads are merged.
__device__ __forceinline__ int get_thread_column(int thread) {
    return FROM_HALVES ? thread / WARP % 4 * 4 + thread % 4 : thread / 2 % SIDE;
}
__device__ __forceinline__ int get_thread_row(int thread) {
    return FROM_HALVES ? thread / (4 * WARP) * 8 + thread % WARP / 4
                       : thread / WARP * 2 + thread % 2;
}

// A thread's centres are two packs half a tile apart, so that a warp's loads are contiguous.
__device__ __forceinline__ int get_centre_offset(int column) {
    return column / LANES * SIDE * LANES + column % LANES;
}

template <int SIZE>
__device__ __forceinline__ void load(Real (&to)[SIZE], const Real* from, int pack_stride) {
    constexpr int WIDTH = SIZE < LANES ? SIZE : LANES;
    EACH(p, SIZE / WIDTH) {
        const Pack<WIDTH> pack = *reinterpret_cast<const Pack<WIDTH>*>(from + p * pack_stride);
        EACH(i, WIDTH) to[p * WIDTH + i] = pack.at[i];
    }
}

// A step is 16 float16 features. For a tile of so many points, it takes this many packs.
__device__ __forceinline__ int count_packs(int points, int steps) { return 2 * points * steps; }

__device__ __forceinline__ void stage_packs(Pack<LANES>* to, const Half* from, int count) {
    for (int k = threadIdx.x; k < count; k += THREADS) start_copy(to + k, from + 8 * k);
}

// The dot products of the float16 copies of two tiles. If SPLIT, the queries are [low, high] and
// the centres [high, low]. The two small terms come first, and then high times high.
template <class Sums, class Packs>
__device__ __forceinline__ void multiply_halves(Sums& dots, const Packs* queries,
                                                const Packs* centres, int steps) {
    const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    queries += warp / 4 * (ROWS / 2) * WARP + lane;
    centres += warp % 4 * 2 * WARP + lane;
    const auto add_steps = [&](int first_step, int count) {
#pragma unroll 2
        for (int step = 0; step < count; ++step) {
            Packs a[(ROWS + 1) / 2], b[2];
            const int offset = count_packs(TILE_QUERIES, first_step + step);
            EACH(i, ROWS / 2) a[i] = queries[offset + i * WARP];
            EACH(j, 2) b[j] = centres[count_packs(TILE_CENTRES, step) + j * WARP];
            add_half_products(dots, a, b);
        }
    };
    EACH(r, ROWS) EACH(c, COLUMNS) dots[r][c] = 0;
    add_steps(0, steps);
    if (SPLIT) add_steps(steps / 2, steps / 2);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) product(
    const Real* __restrict__ queries,       // [depth][n_queries]
    const Real* __restrict__ query_norms,   // [n_queries]
    const Real* __restrict__ centres,       // [depth][n_centres]
    const Real* __restrict__ centre_norms,  // [n_centres]
    const Real* __restrict__ values,        // [classes][n_centres]
    const Real* __restrict__ gram,          // [n_queries][n_centres]
    const Half* __restrict__ query_halves,  // [n_queries * 16 * steps]
    const Half* __restrict__ centre_halves, // [n_centres * 16 * steps]
    Real* __restrict__ partial_sums,        // [runs][classes][n_queries]
    Real* __restrict__ partial_maxima,       // [runs][n_queries]
    Index n_queries, Index n_centres, Index depth, Index steps, Index run_length) {
    __shared__ Shared shared;

    const int column_index = get_thread_column(threadIdx.x);
    const int thread_query = get_thread_row(threadIdx.x) * ROWS;
    const int thread_centre = column_index * LANES;
    const Index first_query = Index(blockIdx.x) * TILE_QUERIES;
    const Index begin = blockIdx.y * run_length;
    const Index end = begin + run_length < n_centres ? begin + run_length : n_centres;
    queries += first_query;
    values += Index(blockIdx.z) * CLASSES * n_centres;

    Real exponents[ROWS][COLUMNS], sums[ROWS][CLASSES], max_exponents[ROWS], bases[ROWS];
    EACH(r, ROWS) {
        max_exponents[r] = bases[r] = LOWEST;
        EACH(m, CLASSES) sums[r][m] = 0;
    }
    int step_buffer = 0, tile_buffer = 0;

    const auto stage_step = [&](int buffer, Index tile, Index feature) {
        stage(shared.points.queries[buffer], queries + feature * n_queries, n_queries);
        stage(shared.points.centres[buffer], centres + feature * n_centres + tile, n_centres);
    };
    const auto stage_tile = [&](int for_step, int for_tile, Index tile) {
        if (FROM_COORDINATES) stage_step(for_step, tile, 0);
        stage(shared.norms[for_tile], centre_norms + tile, n_centres);
        stage(shared.values[for_tile], values + tile, n_centres);
    };
    // One barrier both publishes this step's buffers and frees the last step's for the next.
    const auto begin_step = [&](Index tile, Index feature) {
        finish_copies();
        __syncthreads();
        if (FROM_COORDINATES && feature + DEPTH < depth) {
            stage_step(step_buffer ^ 1, tile, feature + DEPTH);
        } else if (tile + TILE_CENTRES < end) {
            stage_tile(step_buffer ^ 1, tile_buffer ^ 1, tile + TILE_CENTRES);
        }
    };
    const auto add_features = [&] {
        EACH(k, DEPTH) {
            Real a[ROWS], b[COLUMNS];
            load(a, &shared.points.queries[step_buffer][k][thread_query], LANES);
            load(b, &shared.points.centres[step_buffer][k][thread_centre], SIDE * LANES);
            EACH(r, ROWS) EACH(c, COLUMNS) {
                const Real difference = a[r] - b[c];
                exponents[r][c] += DIRECT ? difference * difference : a[r] * b[c];
            }
        }
        step_buffer ^= 1;
    };
    const auto rebase = [&] {
        EACH(r, ROWS) {
            const Real factor = fast_exp2(bases[r] - max_exponents[r]);
            bases[r] = max_exponents[r];
            EACH(m, CLASSES) sums[r][m] *= factor;
        }
    };

    // The queries' copies stay in shared memory, and the centres' follow them there tile by tile.
    Pack<LANES>* const shared_queries = dynamic_shared_memory();
    Pack<LANES>* const shared_centres = shared_queries + count_packs(TILE_QUERIES, steps);
    const auto stage_halves = [&](Index tile) {
        stage_packs(shared_centres, centre_halves + tile * 16 * steps,
                    count_packs(TILE_CENTRES, steps));
    };

    if (FROM_HALVES) {
        stage_packs(shared_queries, query_halves + first_query * 16 * steps,
                    shared_centres - shared_queries);
        stage_halves(begin);
    }
    stage_tile(0, 0, begin);
    for (Index tile = begin; tile < end; tile += TILE_CENTRES, tile_buffer ^= 1) {
        begin_step(tile, 0);
        Real norms[COLUMNS];
        if constexpr (FROM_HALVES) {
            multiply_halves(exponents, shared_queries, shared_centres, steps);
            __syncthreads();
            if (tile + TILE_CENTRES < end) stage_halves(tile + TILE_CENTRES);
        }
        load(norms, &shared.norms[tile_buffer][0][thread_centre], SIDE * LANES);
        if (!FROM_COORDINATES) {
            const Index query = first_query + thread_query, centre = tile + thread_centre;
            if (FROM_GRAM) EACH(r, ROWS) {
                load(exponents[r], gram + (query + r) * n_centres + centre, SIDE * LANES);
            }
            EntryMask cancelled = 0;
            EACH(r, ROWS) EACH(c, COLUMNS) {
                Real& entry = exponents[r][c];
                const Real norm = query_norms[query + r], both = norm + norms[c];
                const Real dot =
                    unscale_dot<SCALED>(DIRECT ? 2 : 2 * LOG2_E, entry, norm, norms[c]);
                entry = DIRECT ? both - dot : dot - Real(LOG2_E) * norms[c];
                if (entry <= Real(CANCELLATION_RATIO) * both) {
                    cancelled |= EntryMask(1) << (r * COLUMNS + c);
                }
            }
            if (DIRECT) {
                recompute_cancelled(exponents, cancelled, [&](int lane, int r, int c) {
                    const int thread = threadIdx.x / WARP * WARP + lane;
                    const Index other =
                        tile + get_thread_column(thread) * LANES + get_centre_offset(c);
                    const Real* row = queries + get_thread_row(thread) * ROWS + r;
                    return sum_squared_differences(row, n_queries, centres + other, n_centres,
                                                   depth);
                });
            }
        } else {
            EACH(r, ROWS) EACH(c, COLUMNS) exponents[r][c] = DIRECT ? 0 : -Real(LOG2_E) * norms[c];
            add_features();  // Outside the loop, its first products absorb the line above.
#pragma unroll 1
            for (Index feature = DEPTH; feature < depth; feature += DEPTH) {
                begin_step(tile, feature);
                add_features();
            }
        }

        bool overflows = false;
        EACH(r, ROWS) {
            EACH(c, COLUMNS) {
                Real& entry = exponents[r][c];
                if (DIRECT) entry = -Real(LOG2_E) * (ROOT ? fast_sqrt(entry) : entry);
                max_exponents[r] = fmax(max_exponents[r], entry);
            }
            overflows |= max_exponents[r] - bases[r] > HEADROOM;
        }
        if (overflows) rebase();
        EACH(r, ROWS) EACH(c, COLUMNS) exponents[r][c] = fast_exp2(exponents[r][c] - bases[r]);
        EACH(m, CLASSES) {
            Real class_values[COLUMNS];
            load(class_values, &shared.values[tile_buffer][m][thread_centre], SIDE * LANES);
            EACH(c, COLUMNS) EACH(r, ROWS) sums[r][m] += exponents[r][c] * class_values[c];
        }
    }

    // The SIDE threads that share a query reduce its maximum exponent, and then its sums.
    __syncthreads();
    EACH(r, ROWS) shared.by_thread[column_index][thread_query + r] = max_exponents[r];
    __syncthreads();
    EACH(r, ROWS) {
        EACH(other, SIDE) {
            max_exponents[r] = fmax(max_exponents[r], shared.by_thread[other][thread_query + r]);
        }
        if (column_index == 0 && blockIdx.z == 0) {
            partial_maxima[blockIdx.y * n_queries + first_query + thread_query + r] =
                max_exponents[r];
        }
    }
    rebase();
    partial_sums +=
        (Index(blockIdx.y) * gridDim.z + blockIdx.z) * CLASSES * n_queries + first_query;
    EACH(m, CLASSES) {
        __syncthreads();
        EACH(r, ROWS) shared.by_thread[column_index][thread_query + r] = sums[r][m];
        __syncthreads();
        if (threadIdx.x < TILE_QUERIES) {
            Real total = 0;
            EACH(other, SIDE) total += shared.by_thread[other][threadIdx.x];
            partial_sums[m * n_queries + threadIdx.x] = total;
        }
    }
}

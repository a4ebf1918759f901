// A symmetric matrix, stored as the tiles of its lower triangle, times values. Each entry is read
// once, and serves both its row and its column. gather.cu adds up the partial sums.
//
// A block takes a patch of one tile, `height` rows by WIDTH columns, and goes down it STEP rows at
// a time. A thread owns LANES columns, and keeps their sums in registers. The sums of a row are
// added over each warp by exchanges, and then over the warps in shared memory.

constexpr int STEP = 8;
constexpr int WARPS = THREADS / WARP;
constexpr int PACKS = (CLASSES + LANES - 1) / LANES;
static_assert(WIDTH == THREADS * LANES && STEP * CLASSES <= THREADS, "the launch must agree");

struct alignas(16) Shared {
    Pack<LANES> entries[STEP][THREADS];  // Each thread reads only what it has copied itself.
    Pack<LANES> values[2][STEP][PACKS];
    Real row_sums[2][WARPS][STEP][CLASSES];
};

// Lanes take the rows of a step in different orders: a lane's i-th row is i ^ lane_row. So the sums
// that a lane sends belong to the row that its partner accumulates.
template <int FIRST, int COUNT, class Row>
__device__ __forceinline__ void sum_rows(Real (&sums)[CLASSES], const Row& process_row) {
    if constexpr (COUNT == 1) {
        process_row(FIRST, sums);
    } else {
        Real others[CLASSES];
        sum_rows<FIRST, COUNT / 2>(sums, process_row);
        sum_rows<FIRST + COUNT / 2, COUNT / 2>(others, process_row);
        add_from_partner(sums, others, COUNT / 2 * (WARP / STEP));
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) symmetric(
    const Index* __restrict__ tiles,  // [gridDim.x][3]: each one's address, row and column
    const Real* __restrict__ values,  // [size][n_classes]
    Real* __restrict__ partial_sums,  // [gridDim.x][gridDim.y + gridDim.z][CLASSES][side]
    Index size, Index side, Index height, Index n_classes, Index first_class) {
    __shared__ Shared shared;

    const int thread = threadIdx.x, lane_row = thread % WARP / (WARP / STEP);
    const Index i = tiles[3 * blockIdx.x + 1], j = tiles[3 * blockIdx.x + 2];
    const int first_row = blockIdx.z * height, first_column = blockIdx.y * WIDTH;
    const int stride = min_index(side, size - j * side), column = first_column + thread * LANES;
    const int n_rows = min_index(height, min_index(side, size - i * side) - first_row);
    if (n_rows <= 0 || first_column >= stride) return;

    const Index address = tiles[3 * blockIdx.x];
    const Real* next = reinterpret_cast<const Real*>(address) + Index(first_row) * stride + column;
    const bool has_whole_packs = address % 16 == 0 && stride % LANES == 0 && column < stride;
    const bool warp_has_columns = ballot_lanes(column < stride);
    const auto start_step = [&](int rows_left) {
        if (has_whole_packs && rows_left >= STEP) {
            EACH(r, STEP) start_copy(&shared.entries[r][thread], next + r * stride);
        } else {
#pragma unroll 1
            for (int r = 0; r < STEP; ++r) {
                EACH(c, LANES) {
                    const bool inside = r < rows_left && column + c < stride;
                    shared.entries[r][thread].at[c] =
                        inside ? load_streaming(next + r * stride + c) : 0;
                }
            }
        }
        next += STEP * stride;
    };
    const auto load_value = [&](bool inside, Index point, int m) {
        const Index label = first_class + m;
        return inside && label < n_classes ? values[point * n_classes + label] : 0;
    };

    // The first threads each load the value and reduce the sum of one row of a step and one class.
    const int reduced_row = thread % STEP, reduced_class = thread / STEP;
    const bool is_reducer = reduced_class < CLASSES;
    const auto load_row_value = [&](int row) {
        return load_value(is_reducer && row < n_rows, i * side + first_row + row, reduced_class);
    };
    const auto publish = [&](int buffer, Real value) {
        if (!is_reducer) return;
        shared.values[buffer][reduced_row][reduced_class / LANES].at[reduced_class % LANES] = value;
    };
    partial_sums += Index(blockIdx.x) * (gridDim.y + gridDim.z) * CLASSES * side;
    Real* reduced_sums = partial_sums + (blockIdx.y * CLASSES + reduced_class) * side + first_row;

    if (warp_has_columns) start_step(n_rows);
    Real column_values[LANES][CLASSES], column_sums[LANES][CLASSES];
    EACH(c, LANES) EACH(m, CLASSES) {
        column_values[c][m] = load_value(column + c < stride, j * side + column + c, m);
        column_sums[c][m] = 0;
    }
    publish(0, load_row_value(reduced_row));
    __syncthreads();

#pragma unroll 1
    for (int row = 0, buffer = 0; row < n_rows; row += STEP, buffer ^= 1) {
        const Real next_value = load_row_value(row + STEP + reduced_row);
        Real sums[CLASSES] = {};
        if (warp_has_columns) {
            finish_copies();
            Pack<LANES> entries[STEP];
            EACH(r, STEP) entries[r] = shared.entries[r ^ lane_row][thread];
            if (row + STEP < n_rows) start_step(n_rows - row - STEP);
            sum_rows<0, STEP>(sums, [&](int r, Real(&row_sums)[CLASSES]) {
                Pack<LANES> row_values[PACKS];
                EACH(p, PACKS) row_values[p] = shared.values[buffer][r ^ lane_row][p];
                EACH(m, CLASSES) EACH(c, LANES) {
                    const Real entry = entries[r].at[c], term = entry * column_values[c][m];
                    row_sums[m] = c ? row_sums[m] + term : term;
                    column_sums[c][m] += entry * row_values[m / LANES].at[m % LANES];
                }
            });
            EACH(bit, 2) add_from_partner(sums, sums, 1 << bit);  // Four lanes share a lane_row.
        }
        if (thread % (WARP / STEP) == 0) {
            EACH(m, CLASSES) shared.row_sums[buffer][thread / WARP][lane_row][m] = sums[m];
        }
        publish(buffer ^ 1, next_value);
        __syncthreads();
        if (is_reducer && row + reduced_row < n_rows) {
            Real total = 0;
            EACH(warp, WARPS) total += shared.row_sums[buffer][warp][reduced_row][reduced_class];
            reduced_sums[row + reduced_row] = total;
        }
    }

    if (i == j) return;  // A tile on the diagonal is stored whole, so it needs no column sums.
    partial_sums += (gridDim.y + blockIdx.z) * CLASSES * side + column;
    EACH(m, CLASSES) EACH(c, LANES) {
        if (column + c < stride) partial_sums[m * side + c] = column_sums[c][m];
    }
}

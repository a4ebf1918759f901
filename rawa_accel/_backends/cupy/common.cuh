// Precedes every kernel, after the constants of its variant: Real, ROOT, DIRECT and so on.

using Index = long long;
using Half = unsigned short;       // The bits of a float16.
using EntryMask = unsigned long long;  // One bit for each entry that a thread holds.

constexpr int THREADS = 256, WARP = 32;
[[maybe_unused]] constexpr int LANES = 16 / sizeof(Real);  // The numbers in the widest load.
[[maybe_unused]] constexpr double LOG2_E = 1.4426950408889634;

// An array stays in registers only if every index into it is known at compile time.
#define EACH(index, count) _Pragma("unroll") for (int index = 0; index < count; ++index)

template <int SIZE>
struct alignas(SIZE * sizeof(Real)) Pack {
    Real at[SIZE];
};

// The host emulation of the tests has its own versions of these few instructions.
#ifdef __CUDACC__
__device__ __forceinline__ float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

__device__ __forceinline__ float fast_sqrt(float x) {
    asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// Starts moving 16 aligned bytes from global to shared memory, without using registers.
__device__ __forceinline__ void start_copy(void* to, const void* from) {
#if __CUDA_ARCH__ >= 800
    const unsigned address = static_cast<unsigned>(__cvta_generic_to_shared(to));
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                 :
                 : "r"(address), "l"(__cvta_generic_to_global(from))
                 : "memory");
#else
    *static_cast<int4*>(to) = *static_cast<const int4*>(from);
#endif
}

// Waits for this thread's copies. Other threads see them after a barrier.
__device__ __forceinline__ void finish_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// Reads a number from global memory that will not be needed again.
__device__ __forceinline__ Real load_streaming(const Real* from) { return __ldcs(from); }

__device__ __forceinline__ Half to_half(float x) {
    Half half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(x));
    return half;
}

__device__ __forceinline__ float from_half(Half half) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(half));
    return x;
}

// The shared memory whose size is a launch parameter.
__device__ __forceinline__ Pack<LANES>* dynamic_shared_memory() {
    extern __shared__ Pack<LANES> memory[];
    return memory;
}

// All the lanes of a warp must call the next three together.

// Adds the dot products of 16 float16 features, on the tensor cores. Each number in a pack holds
// two of them. The lanes share the operands and the sums as PTX's mma.m16n8k16 specifies.
template <int ROWS>
__device__ __forceinline__ void add_half_products(float (&sums)[ROWS][8],
                                                  const Pack<4> (&a)[ROWS / 2],
                                                  const Pack<4> (&b)[2]) {
    EACH(i, ROWS / 2) EACH(j, 4) {
        const auto fragment_a = [&](int k) { return __float_as_int(a[i].at[k]); };
        const auto fragment_b = [&](int k) { return __float_as_int(b[j / 2].at[j % 2 * 2 + k]); };
        asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
            "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
            : "+f"(sums[2 * i][2 * j]), "+f"(sums[2 * i][2 * j + 1]), "+f"(sums[2 * i + 1][2 * j]),
              "+f"(sums[2 * i + 1][2 * j + 1])
            : "r"(fragment_a(0)), "r"(fragment_a(1)), "r"(fragment_a(2)), "r"(fragment_a(3)),
              "r"(fragment_b(0)), "r"(fragment_b(1)));
    }
}

__device__ __forceinline__ unsigned ballot_lanes(bool condition) {
    return __ballot_sync(~0u, condition);
}

// Adds to `sums` the `sent` array of the lane `this ^ partner`.
template <class Number, int SIZE>
__device__ __forceinline__ void add_from_partner(Number (&sums)[SIZE], const Number (&sent)[SIZE],
                                                 int partner) {
    EACH(i, SIZE) sums[i] += __shfl_xor_sync(~0u, sent[i], partner);
}
#endif

__device__ __forceinline__ double fast_exp2(double x) { return exp2(x); }
__device__ __forceinline__ double fast_sqrt(double x) { return sqrt(x); }

__device__ __forceinline__ Index min_index(Index a, Index b) { return a < b ? a : b; }

// The scale of a point's float16 copy: the power of two that makes the copy's length about
// 2^14. No coordinate then overflows, and all but negligible ones keep their digits.
__device__ __forceinline__ float get_float16_scale(float squared_norm) {
    return __int_as_float((((__float_as_int(squared_norm) >> 24) & 127) + 50) << 23);
}

// `factor` times the dot product of two points with these squared norms. If IS_SCALED, `dot` is
// that of their float16 copies.
template <bool IS_SCALED>
__device__ __forceinline__ Real unscale_dot(Real factor, Real dot, Real a_norm, Real b_norm) {
    if (!IS_SCALED) return factor * dot;
    return dot * (factor * get_float16_scale(a_norm)) * get_float16_scale(b_norm);
}

// All the lanes of a warp must call the functions below together.

template <class Number>
__device__ __forceinline__ Number warp_sum(Number term) {
    Number sum[1] = {term};
    EACH(bit, 5) add_from_partner(sum, sum, 1 << bit);
    return sum[0];
}

// |a - b|^2 from the coordinates, which are distributed over the lanes.
__device__ __forceinline__ Real sum_squared_differences(const Real* a, Index a_step, const Real* b,
                                                        Index b_step, Index depth) {
    Real square = 0;
#pragma unroll 4
    for (int k = threadIdx.x % WARP; k < int(depth); k += WARP) {
        const Real difference = a[k * a_step] - b[k * b_step];
        square += difference * difference;
    }
    return warp_sum(square);
}

// Replaces each cancelled square, which has a bit in `mask`, by exact(lane, row, column).
template <int HEIGHT, int WIDTH, class Exact>
__device__ __forceinline__ void recompute_cancelled(Real (&squares)[HEIGHT][WIDTH],
                                                    EntryMask mask, Exact exact) {
    static_assert(HEIGHT * WIDTH <= 8 * sizeof(EntryMask), "each entry needs a bit");
    while (const unsigned lanes = ballot_lanes(mask != 0)) {
        const int lane = __ffsll(lanes) - 1;
        const bool is_owner = threadIdx.x % WARP == lane;
        const int entry = warp_sum(is_owner ? __ffsll(mask) - 1 : 0);
        const Real square = exact(lane, entry / WIDTH, entry % WIDTH);
        if (is_owner) {
            mask &= mask - 1;
            EACH(r, HEIGHT) EACH(c, WIDTH) {
                squares[r][c] = r * WIDTH + c == entry ? square : squares[r][c];
            }
        }
    }
}

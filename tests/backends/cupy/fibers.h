// Runs CUDA C++ on the host. Each thread of a block is a fiber that yields at __syncthreads.
//
// A fiber runs as far ahead of the others as the barriers let it, and an asynchronous copy poisons
// its destination at once and completes only when waited for, so a missing barrier or wait shows.
// The lanes of a warp also meet wherever they exchange values.

#include <setjmp.h>
#include <stdint.h>
#include <string.h>
#include <ucontext.h>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static

// <math.h> takes longer to compile than a kernel does.
inline float exp(float x) { return __builtin_expf(x); }
inline double exp(double x) { return __builtin_exp(x); }
inline double exp2(double x) { return __builtin_exp2(x); }
inline float sqrt(float x) { return __builtin_sqrtf(x); }
inline double sqrt(double x) { return __builtin_sqrt(x); }
template <class Real>
inline Real fmax(Real a, Real b) {
    return b > a || a != a ? b : a;
}

inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }

struct Dimensions {
    unsigned x, y, z;
};
static Dimensions threadIdx, blockIdx, gridDim;

namespace fibers {

enum Status { SUCCESS, UNEVEN_BARRIER, MISALIGNED_COPY, UNFINISHED_COPY, UNEVEN_EXCHANGE, OVERRUN };
enum YieldReason { BARRIER, EXCHANGE, END };

struct Copy {
    void* to;
    const void* from;
};
struct Fiber {
    jmp_buf state;
    bool started;
    YieldReason stop;
    int n_copies;
    Copy copies[64];
    alignas(64) char stack[1 << 15];
};

static Fiber fiber_table[256];
static jmp_buf scheduler;
static void (*body)();
static void** arguments;
static Status status;
static int64_t bytes_fetched;
// The shared memory that a launch asks for. The rest of this array must stay untouched.
alignas(16) static char dynamic_shared_memory[1 << 18];
static unsigned launch_bytes;
// `multiply` of tensor_cores.h, and the GPU model's parameters for it.
struct TensorCores {
    void (*multiply)(const float*, const float*, float*, int, int, int, int, int);
    int group, bits;
};
static TensorCores tensor_cores;
// What each lane gives its warp. Two sets take turns, since lanes move on one after another.
alignas(8) static char sent[2][32][128];
static int turn;

// Unlike swapcontext, _setjmp makes no system call.
__attribute__((noinline)) static void yield(YieldReason stop) {
    fiber_table[threadIdx.x].stop = stop;
    if (!_setjmp(fiber_table[threadIdx.x].state)) _longjmp(scheduler, 1);
}

static void run_fiber() {
    for (;;) {
        body();
        if (fiber_table[threadIdx.x].n_copies) status = UNFINISHED_COPY;
        yield(END);
    }
}

__attribute__((noinline)) static void resume(Fiber& fiber) {
    static ucontext_t context;
    if (_setjmp(scheduler)) return;
    if (fiber.started) _longjmp(fiber.state, 1);
    fiber.started = true;
    getcontext(&context);
    context.uc_stack.ss_sp = fiber.stack;
    context.uc_stack.ss_size = sizeof fiber.stack;
    makecontext(&context, run_fiber, 0);
    setcontext(&context);
}

// Runs a warp to its next barrier, and says how many of its lanes ended instead.
static unsigned run_warp(unsigned first) {
    for (;; turn ^= 1) {
        unsigned counts[3] = {};
        for (threadIdx.x = first; threadIdx.x < first + 32; ++threadIdx.x) {
            if (fiber_table[threadIdx.x].stop != END) resume(fiber_table[threadIdx.x]);
            ++counts[fiber_table[threadIdx.x].stop];
        }
        if (!counts[EXCHANGE]) return counts[END];
        if (counts[EXCHANGE] < 32) status = UNEVEN_EXCHANGE;
    }
}

static void run_block(unsigned n_threads) {
    memset(dynamic_shared_memory, 0xff, launch_bytes + 1);
    for (unsigned t = 0; t < n_threads; ++t) fiber_table[t].stop = BARRIER, fiber_table[t].n_copies = 0;
    for (unsigned n_done = 0; n_done < n_threads;) {
        n_done = 0;
        for (unsigned first = 0; first < n_threads; first += 32) n_done += run_warp(first);
        if (n_done && n_done < n_threads && !status) status = UNEVEN_BARRIER;
    }
    if (dynamic_shared_memory[launch_bytes] != char(0xff)) status = OVERRUN;
}

// Sends a value to the warp, and returns the values of all lanes.
template <class Value>
static auto& exchange(const Value& value) {
    static_assert(sizeof value <= sizeof sent[0][0]);
    auto& by_lane = sent[turn];
    memcpy(by_lane[threadIdx.x % 32], &value, sizeof value);
    yield(EXCHANGE);
    return by_lane;
}

template <class... Parameters>
static void call(void (*kernel)(Parameters...)) {
    void** next = arguments;
    struct InOrder {  // Only braces fix the order in which arguments are evaluated.
        InOrder(void (*kernel)(Parameters...), Parameters... values) { kernel(values...); }
    };
    InOrder{kernel, *static_cast<Parameters*>(*next++)...};
}

static int launch(void (*thread)(), const unsigned* grid, unsigned n_threads, void** values) {
    body = thread, arguments = values, status = SUCCESS, bytes_fetched = 0;
    gridDim = {grid[0], grid[1], grid[2]};
    for (blockIdx.z = 0; blockIdx.z < gridDim.z; ++blockIdx.z)
        for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y)
            for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) run_block(n_threads);
    return status;
}

}  // namespace fibers

inline void __syncthreads() { fibers::yield(fibers::BARRIER); }
inline float fast_exp2(float x) { return x < -126 ? 0 : __builtin_exp2f(x); }
inline float fast_sqrt(float x) { return sqrt(x); }

inline void start_copy(void* to, const void* from) {
    if ((uintptr_t(to) | uintptr_t(from)) % 16) fibers::status = fibers::MISALIGNED_COPY;
    fibers::Fiber& fiber = fibers::fiber_table[threadIdx.x];
    fiber.copies[fiber.n_copies++ % 64] = {to, from};
    memset(to, 0xff, 16);
    fibers::bytes_fetched += 16;
}

inline void finish_copies() {
    fibers::Fiber& fiber = fibers::fiber_table[threadIdx.x];
    for (int i = 0; i < fiber.n_copies && i < 64; ++i) {
        memcpy(fiber.copies[i].to, fiber.copies[i].from, 16);
    }
    fiber.n_copies = 0;
}

template <class Real>
inline Real load_streaming(const Real* from) {
    fibers::bytes_fetched += sizeof(Real);
    return *from;
}

inline unsigned ballot_lanes(bool condition) {
    static unsigned lanes;  // Lane 0 goes on first, and counts for all lanes.
    const auto& by_lane = fibers::exchange(condition);
    if (threadIdx.x % 32 == 0) {
        lanes = 0;
        for (int lane = 0; lane < 32; ++lane) lanes |= unsigned(by_lane[lane][0]) << lane;
    }
    return lanes;
}

template <class Number, int SIZE>
inline void add_from_partner(Number (&sums)[SIZE], const Number (&sent)[SIZE], int partner) {
    const void* theirs = fibers::exchange(sent)[threadIdx.x % 32 ^ partner];
    for (int i = 0; i < SIZE; ++i) sums[i] += static_cast<const Number*>(theirs)[i];
}

// The exponents of float16 and float32 are offset by 112. Older compilers have no _Float16.
inline unsigned short to_half(float x) {
    const int sign = __float_as_int(x) >> 16 & 0x8000, bits = __float_as_int(x) & 0x7fffffff;
    const float size = __int_as_float(bits);
    if (!(size < 65520)) return sign | 0x7c00;
    if (size < 0x1p-14f) return sign | int(__builtin_rintf(size * 0x1p24f));
    return sign | (((bits + 0xfff + (bits >> 13 & 1)) >> 13) - (112 << 10));
}

inline float from_half(unsigned short half) {
    return __int_as_float(unsigned(half & 0x8000) << 16 | (half & 0x7fff) << 13) * 0x1p112f;
}

#define dynamic_shared_memory() reinterpret_cast<Pack<LANES>*>(fibers::dynamic_shared_memory)

// Lane 0 does the whole warp's work, by the tables of mma.m16n8k16 in the PTX manual.
template <int ROWS, class A, class B>
inline void add_half_products(float (&sums)[ROWS][8], const A& a, const B& b) {
    struct Share {
        float (*sums)[8];
        const void *a, *b;
    };
    const auto& by_lane = fibers::exchange(Share{sums, &a, &b});
    if (threadIdx.x % 32) return;
    static float left[8 * ROWS][16], right[2][16][16], result[8 * ROWS][32];
    const auto each_sum = [&](auto action) {
        for (int lane = 0; lane < 32; ++lane) {
            const auto own = reinterpret_cast<const Share*>(by_lane[lane])->sums;
            for (int r = 0; r < ROWS; ++r)
                for (int c = 0; c < 8; ++c)
                    action(own[r][c], result[8 * r + lane / 4][c / 2 * 8 + lane % 4 * 2 + c % 2]);
        }
    };
    for (int lane = 0; lane < 32; ++lane) {
        const Share& share = *reinterpret_cast<const Share*>(by_lane[lane]);
        const auto fragment_a = static_cast<const unsigned short*>(share.a);
        const auto fragment_b = static_cast<const unsigned short*>(share.b);
        for (int h = 0; h < 4 * ROWS; ++h) {
            const int row = h / 8 * 16 + h / 2 % 2 * 8 + lane / 4;
            left[row][h / 4 % 2 * 8 + lane % 4 * 2 + h % 2] = from_half(fragment_a[h]);
        }
        for (int h = 0; h < 16; ++h) {
            const int column = h / 4 * 8 + lane / 4, k = h / 2 % 2 * 8 + lane % 4 * 2 + h % 2;
            right[column / 16][k][column % 16] = from_half(fragment_b[h]);
        }
    }
    each_sum([](float& own, float& shared) { shared = own; });
    const auto& model = fibers::tensor_cores;
    model.multiply(*left, **right, *result, 8 * ROWS, 32, 16, model.group, model.bits);
    each_sum([](float& own, float& shared) { own = shared; });
}

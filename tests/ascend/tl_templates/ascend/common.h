// A stand-in for the device header, so that g++ builds the AscendC of SIMT kernels for a CPU.
// It follows the intrinsics' names and TileLang's use of them. Cores run in turn.
#pragma once
#include <math.h>
#include <setjmp.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __global__
#define __vector__
#define __simt_vf__
#define __gm__
#define __ubuf__
#define __launch_bounds__(threads)

enum pipe_t { PIPE_V, PIPE_MTE2, PIPE_MTE3, PIPES };
enum event_t : int {};
enum class asc_load_l2_cache_mode {};
enum class asc_store_l2_cache_mode {};

using half = _Float16;

struct bfloat16_t {
  uint16_t bits;
  bfloat16_t() = default;
  bfloat16_t(float value) {
    uint32_t wide = __builtin_bit_cast(uint32_t, value);
    bits = value != value ? 0x7FC0 : (wide + 0x7FFF + (wide >> 16 & 1)) >> 16;
  }
  operator float() const { return __builtin_bit_cast(float, uint32_t(bits) << 16); }
};

namespace tl::limits {
constexpr float kFloatInf = INFINITY, kFloatNInf = -INFINITY, kFloatNaN = NAN;
}
template <class T> T min(T a, T b) { return b < a || a != a ? b : a; }
template <class T> T max(T a, T b) { return b > a || a != a ? b : a; }

inline struct { uint32_t x; } threadIdx;
inline int64_t block_idx;

namespace stand_in {
constexpr int WARP = 32, THREADS = 1024, STACK = 1 << 16, BUFFER = 216 * 1024;
alignas(32) inline uint8_t buffer[BUFFER];
inline const char *fault;

// Threads are coroutines. After their start they switch by _longjmp, which makes no system call.
inline jmp_buf scheduler, resume[THREADS];
inline bool started[THREADS], running[THREADS];
inline void (*task)(void *);
inline void *task_data;
inline int threads;
inline long progress;

inline void yield() {
  if (!_setjmp(resume[threadIdx.x])) _longjmp(scheduler, 1);
}

inline void thread_main() {
  for (;;) {
    task(task_data);
    running[threadIdx.x] = false, ++progress;
    yield();
  }
}

inline void step(int thread) {
  threadIdx.x = thread;
  if (_setjmp(scheduler)) return;
  if (started[thread]) _longjmp(resume[thread], 1);
  static ucontext_t context;
  static void *stacks[THREADS];
  getcontext(&context);
  context.uc_stack = {stacks[thread] ? stacks[thread] : stacks[thread] = malloc(STACK), 0, STACK};
  makecontext(&context, thread_main, 0);
  started[thread] = true;
  setcontext(&context);
}

struct Barrier {
  int waiting, round;
  void wait(int count) {
    int own = round;
    ++progress;
    if (++waiting == count) waiting = 0, ++round;
    while (round == own) yield();
  }
};
inline Barrier whole_core, warps[THREADS / WARP];

// Each warp runs as far as it can before the next starts, so that a missing barrier shows.
inline void run_threads(int count) {
  threads = count;
  for (int thread = 0; thread < count; ++thread) running[thread] = true;
  for (long before = -1; before != progress;) {
    before = progress;
    for (int first = 0; first < count; first += WARP)
      for (long seen = -1; seen != progress;) {
        seen = progress;
        for (int thread = first; thread < first + WARP; ++thread)
          if (running[thread]) step(thread);
      }
  }
  for (int thread = 0; thread < count; ++thread)
    if (running[thread]) fault = "threads wait for others that never come", started[thread] = false;
}

// The two copy pipes work as late as their flags allow, so that a wait that is missing after a copy shows.
// No copy ever starts too early here. A wait that is missing before one shows only by its flag staying set.
struct Order {
  enum { COPY, NOTIFY, WAIT } kind;
  pipe_t from, to;
  int event;
  uint8_t *target, *source;
  int64_t bytes;
};
constexpr int QUEUE = 1 << 14;
inline Order queues[PIPES][QUEUE];
inline int done[PIPES], given[PIPES], flags[PIPES][PIPES][8];

inline bool advance(pipe_t pipe);

inline void carry_out(const Order &order) {
  int &flag = flags[order.from][order.to][order.event];
  if (order.kind == Order::COPY) memcpy(order.target, order.source, order.bytes);
  if (order.kind == Order::NOTIFY) ++flag;
  if (order.kind != Order::WAIT) return;
  while (!flag && advance(order.from)) {}
  if (--flag < 0) fault = "a pipe waits for a flag that nothing sets", flag = 0;
}

inline bool advance(pipe_t pipe) {
  if (done[pipe] == given[pipe]) return false;
  carry_out(queues[pipe][done[pipe]++ % QUEUE]);
  return true;
}

inline void give(pipe_t pipe, Order order) {
  if (pipe == PIPE_V) return carry_out(order);
  if (given[pipe] - done[pipe] == QUEUE) advance(pipe);
  queues[pipe][given[pipe]++ % QUEUE] = order;
}

inline void copy(pipe_t pipe, uint8_t *target, uint8_t *source, int64_t bursts, int64_t bytes) {
  const uint8_t *on_chip = pipe == PIPE_MTE2 ? target : source;
  if (bursts != 1) fault = "a copy has several bursts, which are not modelled";
  else if ((uintptr_t(target) | uintptr_t(source) | bytes) % 32) fault = "a copy is not aligned to 32 bytes";
  else if (on_chip < buffer || on_chip + bytes > buffer + BUFFER) fault = "a copy leaves the on-chip buffer";
  else give(pipe, {Order::COPY, pipe, pipe, 0, target, source, bytes});
}
} // namespace stand_in

// What a copy has not written reads as NaN.
inline void asc_init() { memset(stand_in::buffer, 0xFF, stand_in::BUFFER); }

inline void asc_syncthreads() { stand_in::whole_core.wait(stand_in::threads); }

template <class T> T asc_shfl_xor(T value, int distance) {
  static T offered[stand_in::THREADS];
  auto &warp = stand_in::warps[threadIdx.x / stand_in::WARP];
  offered[threadIdx.x] = value;
  warp.wait(stand_in::WARP);
  value = offered[threadIdx.x ^ distance];
  warp.wait(stand_in::WARP);
  return value;
}

namespace cce {
struct dim3 {
  int x;
  explicit dim3(int threads) : x(threads) {}
};
} // namespace cce

template <auto function, class... Arguments> void asc_vf_call(cce::dim3 threads, Arguments... arguments) {
  auto call = [&] { function(arguments...); };
  stand_in::task = [](void *data) { (*static_cast<decltype(call) *>(data))(); };
  stand_in::task_data = &call;
  stand_in::run_threads(threads.x);
}

template <class... Rest> void asc_copy_gm2ub_align(uint8_t *to, uint8_t *from, int64_t bursts, int64_t bytes, Rest...) {
  stand_in::copy(PIPE_MTE2, to, from, bursts, bytes);
}

template <class... Rest> void asc_copy_ub2gm_align(uint8_t *to, uint8_t *from, int64_t bursts, int64_t bytes, Rest...) {
  stand_in::copy(PIPE_MTE3, to, from, bursts, bytes);
}

// Here a pipe always keeps its own order.
inline void asc_sync_pipe(pipe_t) {}

inline void asc_sync_notify(pipe_t from, pipe_t to, event_t event) {
  stand_in::give(from, {stand_in::Order::NOTIFY, from, to, event});
}

inline void asc_sync_wait(pipe_t from, pipe_t to, event_t event) {
  stand_in::give(to, {stand_in::Order::WAIT, from, to, event});
}

extern "C" void start_core(int64_t core) { block_idx = core, stand_in::fault = nullptr; }

extern "C" const char *finish_core() {
  while (stand_in::advance(PIPE_MTE2) || stand_in::advance(PIPE_MTE3)) {}
  for (int *flag = &stand_in::flags[0][0][0], *end = flag + PIPES * PIPES * 8; flag < end; *flag++ = 0)
    if (*flag && !stand_in::fault) stand_in::fault = "a flag is set that nothing waits for";
  return stand_in::fault;
}

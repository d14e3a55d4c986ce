/* The yardstick's rows with no message library: what the hardware allows.
 *
 *   bare host-tcp|device|mixed|managed|device-tcp latency,bandwidth,rate,strided,allreduce
 *
 * Prints the yardstick's CSV, each value the best of ROUNDS rounds. The two ends are threads on
 * two cores. `host-tcp` is the socket's part of `device-tcp`. CUDA is loaded at run time. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <time.h>

enum { ROUNDS = 5, WINDOW = 64, ARENA = 64 << 20 };
/* Longer writes to a socket leave the cache before the reader takes them. */
enum { TCP_PIECE = 256 << 10 };
static const double ROUND_SECONDS = 0.004;
static const size_t SIZES[] = {8, 256, 4096, 65536, 1 << 20, 16 << 20, 64 << 20};

/* What one end does for so many bytes. */
typedef void Step(int end, size_t bytes);
typedef struct {
  _Alignas(128) atomic_long count;
} Line;

static char *out[2], *in[2];
static Line arrived[2];
static int sockets[2];

static void require(int holds, const char *what) {
  if (!holds) fprintf(stderr, "bare: cannot %s\n", what), exit(1);
}

/* The two ends */

static void announce(Line *line, long count) {
  atomic_store_explicit(&line->count, count, memory_order_release);
}

static void await(Line *line, long count) {
  while (atomic_load_explicit(&line->count, memory_order_acquire) < count) {}
}

static void meet(int end) {
  static _Thread_local long meetings;
  announce(&arrived[end], ++meetings);
  await(&arrived[!end], meetings);
}

/* A TCP socket on loopback */

static void open_sockets(void) {
  struct sockaddr_in address = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {0}};
  struct sockaddr *name = (struct sockaddr *)&address;
  socklen_t length = sizeof address;
  int listener = socket(AF_INET, SOCK_STREAM, 0), on = 1;
  sockets[0] = socket(AF_INET, SOCK_STREAM, 0);
  require(!bind(listener, name, length) && !listen(listener, 1) &&
              !getsockname(listener, name, &length) && !connect(sockets[0], name, length) &&
              (sockets[1] = accept(listener, NULL, NULL)) >= 0,
          "connect over loopback");
  for (int end = 0; end < 2; end++) setsockopt(sockets[end], IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
}

static void transmit(int end, int to, size_t bytes) {
  for (size_t at = 0; at < bytes;) {
    size_t piece = bytes - at < TCP_PIECE ? bytes - at : TCP_PIECE;
    ssize_t done = end == to ? recv(sockets[end], in[end] + at, piece, MSG_DONTWAIT)
                             : send(sockets[end], out[end] + at, piece, MSG_DONTWAIT);
    require(done > 0 || (done < 0 && errno == EAGAIN), "use the socket");
    if (done > 0) at += done;
  }
}

static void tcp_ping_pong(int end, size_t bytes) { transmit(end, 1, bytes), transmit(end, 0, bytes); }
static void tcp_stream(int end, size_t bytes) { transmit(end, 1, bytes), transmit(end, 0, 1); }

/* CUDA, from one end */

static void *stream, *gpu[2], *pinned;
static int (*cu_copy)(void *, const void *, size_t, void *), (*cu_wait)(void *);

static void open_gpu(int is_managed) {
  void *cuda = dlopen("libcuda.so.1", RTLD_NOW), *context;
  require(cuda != NULL, "load libcuda.so.1");
#define CU(name, ...) ((int (*)(__VA_ARGS__))dlsym(cuda, name))
  int failed = CU("cuInit", unsigned)(0) ||
               CU("cuDevicePrimaryCtxRetain", void **, int)(&context, 0) ||
               CU("cuCtxSetCurrent", void *)(context) ||
               CU("cuStreamCreate", void **, unsigned)(&stream, 1) ||
               CU("cuMemAllocHost_v2", void **, size_t)(&pinned, ARENA);
  for (int i = 0; i < 2 && !failed; i++)
    failed = (is_managed ? CU("cuMemAllocManaged", void **, size_t, unsigned)(gpu + i, ARENA, 1)
                         : CU("cuMemAlloc_v2", void **, size_t)(gpu + i, ARENA)) ||
             CU("cuMemsetD8_v2", void *, unsigned char, size_t)(gpu[i], 1, ARENA);
  require(!failed && !CU("cuCtxSynchronize", void)(), "set up CUDA");
  cu_copy = dlsym(cuda, "cuMemcpyAsync"), cu_wait = dlsym(cuda, "cuStreamSynchronize");
}

static void gpu_copy(int end, void *to, const void *from, size_t bytes) {
  if (end == 0) require(!cu_copy(to, from, bytes, stream) && !cu_wait(stream), "copy with CUDA");
}

static void on_device(int end, size_t bytes) { gpu_copy(end, gpu[1], gpu[0], bytes); }
static void download(int end, size_t bytes) { gpu_copy(end, pinned, gpu[0], bytes); }
static void upload(int end, size_t bytes) { gpu_copy(end, gpu[1], pinned, bytes); }

/* Timing */

static struct { Step *step; size_t bytes; long steps; } order;
static cpu_set_t allowed;

static void bind_to_core(int end) {
  cpu_set_t one;
  CPU_ZERO(&one);
  for (int cpu = 0, seen = 0; cpu < CPU_SETSIZE; cpu++)
    if (CPU_ISSET(cpu, &allowed) && seen++ == end) CPU_SET(cpu, &one);
  require(!sched_setaffinity(0, sizeof one, &one), "get two cores");
}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec / 1e9;
}

static double follow_order(int end) {
  meet(end);
  double start = now();
  for (long i = 0; i < order.steps; i++) order.step(end, order.bytes);
  double seconds = (now() - start) / order.steps;
  meet(end);
  return seconds;
}

static void prepare(int end) {
  bind_to_core(end);
  out[end] = aligned_alloc(4096, ARENA), in[end] = aligned_alloc(4096, ARENA);
  require(out[end] && in[end], "allocate");
  memset(out[end], 0x3f, ARENA), memset(in[end], 0x3f, ARENA);
}

static void *second_end(void *unused) {
  for (prepare(1);;) follow_order(1);
  return unused;
}

static double seconds(Step *step, size_t bytes) {
  order.step = step, order.bytes = bytes, order.steps = bytes <= 4096 ? 20 : 1;
  double best = follow_order(0);
  for (int i = 0; i < ROUNDS; i++) {
    order.steps = 1 + ROUND_SECONDS / best;
    double round = follow_order(0);
    if (i == 0 || round < best) best = round;
  }
  return best;
}

/* Rows: the seconds that a message, a window or a call takes, or 0 where there is no such row. */

typedef enum { LATENCY, RATE, BANDWIDTH, STRIDED, ALLREDUCE } Test;

/* A window is one write, and gaps are free. In an allreduce, the bytes cross at least once. */
static double host_tcp(Test test, size_t bytes) {
  if (test == RATE || test == BANDWIDTH) return seconds(tcp_stream, bytes);
  return seconds(tcp_ping_pong, bytes) / 2;
}

/* A window is one copy, and gaps are free. An allreduce reads two buffers and writes two. */
static double device(Test test, size_t bytes) {
  return seconds(on_device, test == ALLREDUCE ? 2 * bytes : bytes);
}

static double mixed(Test test, size_t bytes) {
  if (test == RATE || test == BANDWIDTH) return seconds(download, bytes);
  return test == ALLREDUCE ? 0 : (seconds(download, bytes) + seconds(upload, bytes)) / 2;
}

/* The copies overlap the wire, but for the first bytes down and the last bytes up. */
static double device_tcp(Test test, size_t bytes) {
  static double both_copies;
  if (!both_copies) both_copies = seconds(download, 8) + seconds(upload, 8);
  return host_tcp(test, bytes) + both_copies;
}

int main(int argc, char **argv) {
  static const struct { const char *name; double (*row)(Test, size_t); } SUITES[] = {
      {"host-tcp", host_tcp}, {"device", device}, {"mixed", mixed},
      {"managed", device},    {"device-tcp", device_tcp}};
  double (*row)(Test, size_t) = NULL;
  for (size_t i = 0; argc == 3 && i < sizeof SUITES / sizeof *SUITES; i++)
    if (!strcmp(argv[1], SUITES[i].name)) row = SUITES[i].row;
  require(row != NULL, "start without a suite and a list of tests");
  const char *suite = argv[1], *tests = argv[2];
  if (strstr(suite, "tcp")) open_sockets();
  if (!strstr(suite, "host")) open_gpu(!strcmp(suite, "managed"));
  pthread_t thread;
  require(!sched_getaffinity(0, sizeof allowed, &allowed), "list the cores");
  require(!pthread_create(&thread, NULL, second_end, NULL), "start a thread");
  prepare(0);

  for (size_t s = 0; s < sizeof SIZES / sizeof *SIZES; s++) {
    size_t bytes = SIZES[s], burst = bytes * WINDOW < ARENA ? bytes * WINDOW : ARENA;
    double time;
    if (strstr(tests, "latency"))
      printf("latency,%s,%zu,%.4g,us\n", suite, bytes, row(LATENCY, bytes) * 1e6);
    if (strstr(tests, "rate") && bytes == 8)
      printf("rate,%s,%zu,%.4g,Mmsg/s\n", suite, bytes, WINDOW / row(RATE, burst) / 1e6);
    if (strstr(tests, "bandwidth") && bytes >= 4096)
      printf("bandwidth,%s,%zu,%.4g,GB/s\n", suite, bytes, burst / row(BANDWIDTH, burst) / 1e9);
    if (strstr(tests, "strided") && (bytes == 65536 || bytes == 1 << 20))
      printf("strided,%s,%zu,%.4g,us\n", suite, bytes, row(STRIDED, bytes) * 1e6);
    if (strstr(tests, "allreduce") && bytes <= 16 << 20 && (time = row(ALLREDUCE, bytes)))
      printf("allreduce,%s,%zu,%.4g,us\n", suite, bytes, time * 1e6);
  }
  return 0;
}

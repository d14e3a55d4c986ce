/* Times steps as a solver on GPUs makes them: one kernel that writes the data, a wait for it, and
 * then the calls. It is written against the MPI standard, and loads CUDA at run time.
 *
 *   mpiexec -n RANKS solver MEMORY,... TEST,...|all [kernels]
 *
 * The memories are device, managed, pool and virtual. With `kernels` the calls are left out, which
 * gives the limit. Prints the yardstick's CSV, with the memory after its test's name. A size is that
 * of one message, or of all blocks of one buffer in a collective. Each row's last step is checked. */
#include <dlfcn.h>
#include <mpi.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define LENGTH(array) (int)(sizeof(array) / sizeof *(array))
#define CUDA(name, ...) require(!((int (*)())dlsym(cuda, #name))(__VA_ARGS__), #name " failed")

enum { ROUNDS = 3, FACES = 6, ARENA = 32 << 20, RAMP = 1024, THREADS = 256 };
static const double ROUND_SECONDS = 0.015;

/* fill(out, count, base): out[i] = base + i % RAMP, as floats, whose sums are exact. */
static const char PTX[] =
    ".version 6.0\n.target sm_50\n.address_size 64\n"
    ".visible .entry fill(.param .u64 out, .param .u32 count, .param .u32 base) {\n"
    "  .reg .pred past; .reg .u32 i, a, b; .reg .u64 start, offset; .reg .f32 value;\n"
    "  mov.u32 a, %ctaid.x; mov.u32 b, %ntid.x; mov.u32 i, %tid.x; mad.lo.u32 i, a, b, i;\n"
    "  ld.param.u32 a, [count]; setp.ge.u32 past, i, a; @past ret;\n"
    "  ld.param.u32 a, [base]; and.b32 b, i, 1023; add.u32 a, a, b; cvt.rn.f32.u32 value, a;\n"
    "  ld.param.u64 start, [out]; mul.wide.u32 offset, i, 4; add.u64 start, start, offset;\n"
    "  st.f32 [start], value; ret;\n}\n";

static void *cuda, *kernel;
static int rank, ranks, count, root;
static unsigned step;
static float *out, *in, *mirror;
static bool is_checked;
static char row_name[64] = "start";

static void require(bool holds, const char *what) {
  if (holds) return;
  fprintf(stderr, "solver: %s: %s\n", row_name, what);
  exit(1);
}

static float *allocate_virtual(void) {
  struct {
    int type, handle_types, location_type, device;
    void *windows_only;
    long flags;
  } properties = {.type = 1, .handle_types = 1, .location_type = 1};
  struct { int location_type, device, flags; } access = {.location_type = 1, .flags = 3};
  float *start;
  unsigned long long handle;
  CUDA(cuMemAddressReserve, &start, (size_t)ARENA, 0L, 0L, 0L);
  CUDA(cuMemCreate, &handle, (size_t)ARENA, &properties, 0L);
  CUDA(cuMemMap, start, (size_t)ARENA, 0L, handle, 0L);
  CUDA(cuMemSetAccess, start, (size_t)ARENA, &access, 1L);
  return start;
}

static float *allocate(const char *memory) {
  float *start = NULL;
  if (!strcmp(memory, "device")) CUDA(cuMemAlloc_v2, &start, (size_t)ARENA);
  else if (!strcmp(memory, "managed")) CUDA(cuMemAllocManaged, &start, (size_t)ARENA, 1);
  else if (!strcmp(memory, "pool")) CUDA(cuMemAllocAsync, &start, (size_t)ARENA, NULL);
  else if (!strcmp(memory, "virtual")) start = allocate_virtual();
  require(start, "the memories are device, managed, pool and virtual");
  CUDA(cuCtxSynchronize, 0);
  return start;
}

static unsigned base_of(int sender) { return 1 + (step * 7 + sender * 131) % 2039; }

static void compute(unsigned floats) {
  static int (*launch)(), (*wait)(void *);
  if (!launch) launch = dlsym(cuda, "cuLaunchKernel"), wait = dlsym(cuda, "cuStreamSynchronize");
  unsigned base = base_of(rank), blocks = (floats + THREADS - 1) / THREADS;
  void *arguments[] = {&out, &floats, &base};
  int failed = launch(kernel, blocks, 1, 1, THREADS, 1, 1L, 0L, NULL, arguments, NULL);
  require(!failed && !wait(NULL), "the kernel failed");
}

/* Expects the sum of what the ranks from `first` up to `end` wrote, from their float `from` on. */
static void expect_sum(const float *data, int floats, int from, int first, int end) {
  if (!is_checked) return;
  CUDA(cuMemcpy, mirror, data, floats * sizeof(float));
  float base = 0;
  for (int sender = first; sender < end; sender++) base += base_of(sender);
  for (int i = 0; i < floats; i++)
    require(mirror[i] == base + (end - first) * ((from + i) % RAMP), "wrong payload");
}

static void expect(const float *data, int floats, int from, int sender) {
  expect_sum(data, floats, from, sender, sender + 1);
}

/* The calls of each test */

#define WORLD MPI_COMM_WORLD
#define FACE(buffer, index) buffer + (index) * count, count, MPI_FLOAT
#define BLOCKS out, count / ranks, MPI_FLOAT, in, count / ranks, MPI_FLOAT

static int beside(int distance) { return (rank + ranks + distance) % ranks; }

static void halo(void) {
  for (int i = 0; i < 2; i++) {
    int to = beside(i ? -1 : 1), from = beside(i ? 1 : -1);
    MPI_Sendrecv(FACE(out, i), to, i, FACE(in, i), from, i, WORLD, MPI_STATUS_IGNORE);
    expect(in + i * count, count, i * count, from);
  }
  MPI_Allreduce(out, in, 2, MPI_FLOAT, MPI_SUM, WORLD);
  expect_sum(in, 2, 0, 0, ranks);
}

static void faces(void) {
  MPI_Request requests[2 * FACES];
  MPI_Status statuses[2 * FACES];
  for (int i = 0; i < FACES; i++)
    MPI_Irecv(FACE(in, i), beside(-1 - i % (ranks - 1)), i, WORLD, requests + i);
  for (int i = 0; i < FACES; i++)
    MPI_Isend(FACE(out, i), beside(1 + i % (ranks - 1)), i, WORLD, requests + FACES + i);
  MPI_Waitall(2 * FACES, requests, statuses);
  for (int i = 0; i < FACES; i++)
    expect(in + i * count, count, i * count, beside(-1 - i % (ranks - 1)));
}

static void expect_blocks(int from) {
  for (int i = 0; i < ranks; i++) expect(in + i * (count / ranks), count / ranks, from, i);
}

static void alltoall(void) { MPI_Alltoall(BLOCKS, WORLD), expect_blocks(rank * (count / ranks)); }
static void allgather(void) { MPI_Allgather(BLOCKS, WORLD), expect_blocks(0); }

static void gather(void) {
  MPI_Gather(BLOCKS, root, WORLD);
  if (rank == root) expect_blocks(0);
}

static void scatter(void) {
  MPI_Scatter(BLOCKS, root, WORLD);
  expect(in, count / ranks, rank * (count / ranks), root);
}

static void bcast(void) {
  MPI_Bcast(rank == root ? out : in, count, MPI_FLOAT, root, WORLD);
  if (rank != root) expect(in, count, 0, root);
}

static void allreduce(void) {
  MPI_Allreduce(out, in, count, MPI_FLOAT, MPI_SUM, WORLD);
  expect_sum(in, count, 0, 0, ranks);
}

static void reduce(void) {
  MPI_Reduce(out, in, count, MPI_FLOAT, MPI_SUM, root, WORLD);
  if (rank == root) expect_sum(in, count, 0, 0, ranks);
}

static void reduce_scatter(void) {
  MPI_Reduce_scatter_block(out, in, count / ranks, MPI_FLOAT, MPI_SUM, WORLD);
  expect_sum(in, count / ranks, rank * (count / ranks), 0, ranks);
}

typedef struct {
  const char *name;
  void (*calls)(void);
  /* How many times the size the kernel writes. */
  int messages;
  int sizes[4];
} Test;

static const Test TESTS[] = {
    {"halo", halo, 2, {4 << 10, 64 << 10, 1 << 20}},
    {"faces", faces, FACES, {4 << 10, 32 << 10, 512 << 10}},
    {"alltoall", alltoall, 1, {64 << 10, 1 << 20, 32 << 20}},
    {"bcast", bcast, 1, {4 << 10, 1 << 20, 32 << 20}},
    {"allgather", allgather, 1, {64 << 10, 4 << 20}},
    {"gather", gather, 1, {1 << 20}},
    {"scatter", scatter, 1, {1 << 20}},
    {"allreduce", allreduce, 1, {4 << 10, 256 << 10}},
    {"reduce", reduce, 1, {256 << 10}},
    {"reduce_scatter", reduce_scatter, 1, {256 << 10}},
};

static double timed(const Test *test, bool makes_calls, int steps) {
  MPI_Barrier(WORLD);
  double seconds = MPI_Wtime();
  for (int i = 0; i < steps; i++) {
    root = ++step % ranks;
    compute(test->messages * count);
    /* Without it one rank would run all of its kernels in one turn at the GPU. */
    makes_calls ? test->calls() : (void)MPI_Barrier(WORLD);
  }
  seconds = (MPI_Wtime() - seconds) / steps;
  MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, WORLD);
  return seconds;
}

static int ascending(const void *left, const void *right) {
  double a = *(const double *)left, b = *(const double *)right;
  return (a > b) - (a < b);
}

static void measure(const Test *test, const char *memory, int bytes, bool makes_calls) {
  snprintf(row_name, sizeof row_name, "%s/%s,%s,%d", test->name, memory, memory, bytes);
  count = bytes / sizeof(float);
  double rounds[ROUNDS];
  timed(test, makes_calls, 2);
  int steps = 1 + ROUND_SECONDS / timed(test, makes_calls, 2);
  for (int i = 0; i < ROUNDS; i++) rounds[i] = timed(test, makes_calls, steps);
  is_checked = true, timed(test, makes_calls, 1), is_checked = false;
  qsort(rounds, ROUNDS, sizeof *rounds, ascending);
  if (rank == 0) printf("%s,%.4g,us\n", row_name, rounds[ROUNDS / 2] * 1e6), fflush(stdout);
}

static bool is_listed(const char *list, const char *name) {
  for (const char *at = list; (at = strstr(at, name)); at++)
    if ((at == list || at[-1] == ',') && strchr(",", at[strlen(name)])) return true;
  return !strcmp(list, "all");
}

int main(int argc, char **argv) {
  require(argc == 3 || argc == 4, "usage: solver MEMORY,... TEST,...|all [kernels]");
  require((cuda = dlopen("libcuda.so.1", RTLD_NOW)), "found no CUDA driver");
  void *context, *module;
  CUDA(cuInit, 0);
  CUDA(cuDevicePrimaryCtxRetain, &context, 0);
  CUDA(cuCtxSetCurrent, context);
  CUDA(cuModuleLoadData, &module, PTX);
  CUDA(cuModuleGetFunction, &kernel, module, "fill");
  require((mirror = malloc(ARENA)), "out of memory");
  MPI_Init(NULL, NULL);
  MPI_Comm_rank(WORLD, &rank), MPI_Comm_size(WORLD, &ranks);
  require(ranks >= 2, "needs two ranks or more");
  for (char *memory; (memory = strsep(argv + 1, ","));) {
    out = allocate(memory), in = allocate(memory);
    for (const Test *test = TESTS; test < TESTS + LENGTH(TESTS); test++)
      for (const int *size = test->sizes; *size && is_listed(argv[2], test->name); size++)
        measure(test, memory, *size, argc == 3);
  }
  return MPI_Finalize();
}

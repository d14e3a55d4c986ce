/* Times every point-to-point pattern, one-sided operation and collective on host memory, under any
 * MPI and on two ranks or more. Build it with `mpicc -O3 -pthread`; `sweep --help` lists the options.
 *
 * Prints the yardstick's CSV, with a variant after its test's name, as in `bcast/touched`. A value
 * is the median of a few rounds, each timed by its slowest rank. A size is that of one message, or
 * of one rank's block in a collective. Every row ends with a step whose bytes are checked. */
#define _GNU_SOURCE
#include <fnmatch.h>
#include <mpi.h>
#include <pthread.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define LENGTH(array) (int)(sizeof(array) / sizeof *(array))

enum { FEWEST_ROUNDS = 3, MOST_ROUNDS = 5, MOST_SIZES = 256, TAG = 1 };
enum { WINDOW = 64, WINDOW_BYTES = 4 << 20, STRIDED_FLOATS = 16, FACES = 6 };
/* A rate has one row where other tests have dozens, so it can take this many times as long. */
enum { RATE_TIME = 25 };

/* What one rank, or one of its threads, knows of the row that it runs. */
typedef struct {
  MPI_Comm comm;
  int rank, ranks, left, right;
  /* Ranks 0 and 1 are a pair, as are 2 and 3, and so on. An odd rank out has MPI_PROC_NULL. */
  int partner;
  float *out, *in;
  int count, window, root;
  unsigned step;
  /* Whether senders rewrite their data, and receivers check it, in each step. */
  bool touches;
  bool is_nonblocking;
  /* For the v and w forms. */
  int *counts, *pair_counts, *offsets, *byte_offsets;
  MPI_Datatype *types, strided;
  MPI_Request persistent[4];
  /* For the exchanges of faces. */
  int sources[FACES], destinations[FACES];
  /* For one-sided tests, in which `in` is the window's memory. */
  MPI_Win exposed;
  bool uses_alloc_mem;
} Row;

static char row_name[64] = "start";

static void require(bool holds, const char *what) {
  if (holds) return;
  fprintf(stderr, "sweep: %s: %s\n", row_name, what);
  MPI_Abort(MPI_COMM_WORLD, 1);
}

static void *allocate(size_t bytes) {
  void *memory = malloc(bytes);
  require(memory, "out of memory");
  return memory;
}

/* Payloads: small whole numbers, so that a sum is exact in any order. They differ with the
 * position, the step, the sender and a label, which tells one sender's blocks apart. */

static int ramp(int i) { return (i + (i >> 10)) & 2047; }

static int seed(const Row *row, int sender, int label) {
  return 1 + (row->step * 7 + sender * 131 + label * 17) % 2039;
}

static float *block(const Row *row, float *buffer, int index) {
  return buffer + (size_t)index * row->count;
}

static void produce(const Row *row, float *data, int count, int label) {
  if (!row->touches) return;
  int base = seed(row, row->rank, label);
  for (int i = 0; i < count; i++) data[i] = base + ramp(i);
}

/* Expects the sum of what the ranks from `first` up to `end` produced. */
static void consume_sum(const Row *row, const float *data, int count, int label, int first,
                        int end) {
  if (!row->touches) return;
  float base = 0, senders = end - first;
  int wrong = 0;
  for (int sender = first; sender < end; sender++) base += seed(row, sender, label);
  for (int i = 0; i < count; i++) wrong |= data[i] != base + senders * ramp(i);
  require(!wrong, "wrong payload");
}

static void consume(const Row *row, const float *data, int count, int label, int sender) {
  consume_sum(row, data, count, label, sender, sender + 1);
}

/* One step of each point-to-point test */

#define OUT(index) block(row, row->out, index), row->count, MPI_FLOAT
#define IN(index) block(row, row->in, index), row->count, MPI_FLOAT
#define WITH(peer) peer, TAG, row->comm

static void write_message(Row *row, int index) {
  produce(row, block(row, row->out, index), row->count, index);
}

static void read_message(Row *row, int index, int sender) {
  consume(row, block(row, row->in, index), row->count, index, sender);
}

static void wait_all(int count, MPI_Request *requests) {
  MPI_Status statuses[2 * WINDOW];
  MPI_Waitall(count, requests, statuses);
}

static void send_standard(Row *row) {
  write_message(row, 0);
  MPI_Send(OUT(0), WITH(row->partner));
}

static void send_synchronous(Row *row) {
  write_message(row, 0);
  MPI_Ssend(OUT(0), WITH(row->partner));
}

static void send_strided(Row *row) {
  for (int at = 0; row->touches && at < row->count; at += STRIDED_FLOATS)
    produce(row, row->out + 2 * at, STRIDED_FLOATS, at);
  MPI_Send(row->out, 1, row->strided, WITH(row->partner));
}

static void receive(Row *row) {
  MPI_Recv(IN(0), WITH(row->partner), MPI_STATUS_IGNORE);
  read_message(row, 0, row->partner);
}

static void receive_probed(Row *row) {
  MPI_Status status;
  int count;
  MPI_Probe(row->partner, MPI_ANY_TAG, row->comm, &status);
  MPI_Get_count(&status, MPI_FLOAT, &count);
  require(count == row->count && status.MPI_TAG == TAG, "wrong status");
  receive(row);
}

static void receive_polled(Row *row) {
  MPI_Request request;
  MPI_Irecv(IN(0), WITH(row->partner), &request);
  for (int done = 0; !done;) MPI_Test(&request, &done, MPI_STATUS_IGNORE);
  read_message(row, 0, row->partner);
}

static void receive_strided(Row *row) {
  MPI_Recv(row->in, 1, row->strided, WITH(row->partner), MPI_STATUS_IGNORE);
  for (int at = 0; row->touches && at < row->count; at += STRIDED_FLOATS)
    consume(row, row->in + 2 * at, STRIDED_FLOATS, at, row->partner);
}

static void round_trip(Row *row, void (*sending)(Row *), void (*receiving)(Row *)) {
  if (row->rank % 2) receiving(row), sending(row);
  else sending(row), receiving(row);
}

static void pingpong(Row *row) { round_trip(row, send_standard, receive); }
static void ssend(Row *row) { round_trip(row, send_synchronous, receive); }
static void probe(Row *row) { round_trip(row, send_standard, receive_probed); }
static void polled(Row *row) { round_trip(row, send_standard, receive_polled); }
static void strided(Row *row) { round_trip(row, send_strided, receive_strided); }

static void crossing(Row *row) {
  MPI_Request request;
  write_message(row, 0);
  MPI_Isend(OUT(0), WITH(row->partner), &request);
  receive(row);
  MPI_Wait(&request, MPI_STATUS_IGNORE);
}

static void sendrecv(Row *row) {
  write_message(row, 0);
  MPI_Sendrecv(OUT(0), row->right, TAG, IN(0), WITH(row->left), MPI_STATUS_IGNORE);
  read_message(row, 0, row->left);
}

static void exchange(Row *row) {
  MPI_Request requests[2];
  write_message(row, 0), write_message(row, 1);
  MPI_Isend(OUT(0), WITH(row->right), requests);
  MPI_Isend(OUT(1), WITH(row->left), requests + 1);
  MPI_Recv(IN(0), WITH(row->left), MPI_STATUS_IGNORE);
  MPI_Recv(IN(1), WITH(row->right), MPI_STATUS_IGNORE);
  wait_all(2, requests);
  read_message(row, 0, row->left), read_message(row, 1, row->right);
}

/* MPI_Startall keeps no order, so each direction has a tag of its own. */
static void make_persistent(Row *row) {
  MPI_Recv_init(IN(0), row->left, 0, row->comm, row->persistent);
  MPI_Recv_init(IN(1), row->right, 1, row->comm, row->persistent + 1);
  MPI_Send_init(OUT(0), row->right, 0, row->comm, row->persistent + 2);
  MPI_Send_init(OUT(1), row->left, 1, row->comm, row->persistent + 3);
}

static void persistent(Row *row) {
  write_message(row, 0), write_message(row, 1);
  MPI_Startall(4, row->persistent);
  wait_all(4, row->persistent);
  read_message(row, 0, row->left), read_message(row, 1, row->right);
}

/* Every face goes to another rank, and the communicator becomes the graph of these edges. */
static void make_faces(Row *row) {
  int weights[FACES];
  for (int i = 0; i < FACES; i++) {
    int distance = 1 + i % (row->ranks - 1);
    row->destinations[i] = (row->rank + distance) % row->ranks, weights[i] = 1;
    row->sources[i] = (row->rank + row->ranks - distance) % row->ranks;
  }
  MPI_Dist_graph_create_adjacent(row->comm, FACES, row->sources, weights, FACES, row->destinations,
                                 weights, MPI_INFO_NULL, 0, &row->comm);
  MPI_Neighbor_alltoall_init(OUT(0), IN(0), row->comm, MPI_INFO_NULL, row->persistent);
}

/* All faces have one label, since libraries pair several edges between two ranks differently. */
static void write_faces(Row *row) {
  for (int i = 0; i < FACES; i++) produce(row, block(row, row->out, i), row->count, 0);
}

static void read_faces(Row *row) {
  for (int i = 0; i < FACES; i++)
    consume(row, block(row, row->in, i), row->count, 0, row->sources[i]);
}

static void faces(Row *row) {
  MPI_Request requests[2 * FACES];
  write_faces(row);
  for (int i = 0; i < FACES; i++) MPI_Irecv(IN(i), WITH(row->sources[i]), requests + i);
  for (int i = 0; i < FACES; i++)
    MPI_Isend(OUT(i), WITH(row->destinations[i]), requests + FACES + i);
  wait_all(2 * FACES, requests);
  read_faces(row);
}

static void faces_persistent(Row *row) {
  write_faces(row);
  MPI_Start(row->persistent);
  MPI_Wait(row->persistent, MPI_STATUS_IGNORE);
  read_faces(row);
}

static void post_receives(Row *row, MPI_Request *requests) {
  for (int i = 0; i < row->window; i++) MPI_Irecv(IN(i), WITH(row->partner), requests + i);
}

static void post_sends(Row *row, MPI_Request *requests) {
  for (int i = 0; i < row->window; i++) {
    write_message(row, i);
    MPI_Isend(OUT(i), WITH(row->partner), requests + i);
  }
}

static void read_window(Row *row) {
  for (int i = 0; row->touches && i < row->window; i++) read_message(row, i, row->partner);
}

static void stream(Row *row) {
  MPI_Request requests[WINDOW];
  if (row->rank % 2) {
    post_receives(row, requests);
    wait_all(row->window, requests);
    read_window(row);
    MPI_Send(row->out, 0, MPI_FLOAT, WITH(row->partner));
  } else {
    post_sends(row, requests);
    wait_all(row->window, requests);
    MPI_Recv(row->in, 0, MPI_FLOAT, WITH(row->partner), MPI_STATUS_IGNORE);
  }
}

static void bistream(Row *row) {
  MPI_Request requests[2 * WINDOW];
  post_receives(row, requests), post_sends(row, requests + row->window);
  wait_all(2 * row->window, requests);
  read_window(row);
}

static void waitany(Row *row) {
  MPI_Request requests[2 * WINDOW];
  post_receives(row, requests), post_sends(row, requests + row->window);
  for (int done = 0, index; done < 2 * row->window; done++) {
    MPI_Waitany(2 * row->window, requests, &index, MPI_STATUS_IGNORE);
    if (index < row->window) read_message(row, index, row->partner);
  }
}

/* No sender gets a whole lap of roots ahead, since its own turn as the root holds it back. */
static void anysource(Row *row) {
  if (row->rank != row->root) {
    write_message(row, 0);
    MPI_Send(OUT(0), WITH(row->root));
    return;
  }
  for (int i = 1; i < row->ranks; i++) {
    MPI_Status status;
    MPI_Recv(IN(0), WITH(MPI_ANY_SOURCE), &status);
    read_message(row, 0, status.MPI_SOURCE);
  }
}

/* One step of each one-sided test */

#define AT(rank, index) rank, (MPI_Aint)(index) * row->count, row->count, MPI_FLOAT

static void put_block(Row *row, int index) {
  MPI_Put(OUT(index), AT(row->partner, index), row->exposed);
}

static void get_block(Row *row, int index) {
  MPI_Get(OUT(index), AT(row->partner, index), row->exposed);
}

static void add_block(Row *row, int index) {
  MPI_Accumulate(OUT(index), AT(row->partner, index), MPI_SUM, row->exposed);
}

static void meet_partner(Row *row) {
  MPI_Win_sync(row->exposed);
  MPI_Sendrecv(row->out, 0, MPI_FLOAT, row->partner, TAG, row->in, 0, MPI_FLOAT, WITH(row->partner),
               MPI_STATUS_IGNORE);
  MPI_Win_sync(row->exposed);
}

/* The even rank of a pair operates on some blocks and flushes. The odd one takes no part. */
static void passive(Row *row, void (*operate)(Row *, int), int blocks) {
  bool is_origin = row->rank % 2 == 0, is_source = is_origin != (operate == get_block);
  float *own = is_origin ? row->out : row->in;
  if (row->touches) {
    memset(own, 0, sizeof(float) * row->count * blocks);
    for (int i = 0; is_source && i < blocks; i++) produce(row, block(row, own, i), row->count, i);
    meet_partner(row);
  }
  for (int i = 0; is_origin && i < blocks; i++) operate(row, i);
  if (is_origin) MPI_Win_flush(row->partner, row->exposed);
  if (!row->touches) return;
  meet_partner(row);
  for (int i = 0; !is_source && i < blocks; i++)
    consume(row, block(row, own, i), row->count, i, row->partner);
}

static void put(Row *row) { passive(row, put_block, 1); }
static void get(Row *row) { passive(row, get_block, 1); }
static void accumulate(Row *row) { passive(row, add_block, 1); }
static void put_stream(Row *row) { passive(row, put_block, row->window); }
static void get_stream(Row *row) { passive(row, get_block, row->window); }

static long fetch_and_add_one(Row *row) {
  long one = 1, old;
  MPI_Fetch_and_op(&one, &old, MPI_LONG, row->partner, 0, MPI_SUM, row->exposed);
  MPI_Win_flush(row->partner, row->exposed);
  return old;
}

static void fetch_and_op(Row *row) {
  if (row->rank % 2) return;
  long old = fetch_and_add_one(row);
  require(!row->touches || fetch_and_add_one(row) == old + 1, "wrong count");
}

static void put_fence(Row *row) {
  write_message(row, 0);
  MPI_Put(OUT(0), AT(row->right, 0), row->exposed);
  MPI_Win_fence(0, row->exposed);
  read_message(row, 0, row->left);
}

/* One step of each collective */

#define EITHER(blocking, nonblocking, ...)           \
  do {                                               \
    MPI_Request request;                             \
    if (row->is_nonblocking) {                       \
      nonblocking(__VA_ARGS__, row->comm, &request); \
      MPI_Wait(&request, MPI_STATUS_IGNORE);         \
    } else {                                         \
      blocking(__VA_ARGS__, row->comm);              \
    }                                                \
  } while (0)
#define SUM(count) row->out, row->in, count, MPI_FLOAT, MPI_SUM

/* Each block is labelled with the rank that it is for. */
static void write_blocks(Row *row) {
  for (int rank = 0; row->touches && rank < row->ranks; rank++) write_message(row, rank);
}

static void read_blocks(Row *row, const int *counts, int label) {
  for (int rank = 0; row->touches && rank < row->ranks; rank++)
    consume(row, block(row, row->in, rank), counts ? counts[rank] : row->count, label, rank);
}

static void barrier(Row *row) {
  MPI_Request request;
  if (row->is_nonblocking) MPI_Ibarrier(row->comm, &request), MPI_Wait(&request, MPI_STATUS_IGNORE);
  else MPI_Barrier(row->comm);
}

static void bcast(Row *row) {
  bool is_root = row->rank == row->root;
  if (is_root) write_message(row, 0);
  EITHER(MPI_Bcast, MPI_Ibcast, is_root ? row->out : row->in, row->count, MPI_FLOAT, row->root);
  if (!is_root) read_message(row, 0, row->root);
}

static void reduce(Row *row) {
  write_message(row, 0);
  EITHER(MPI_Reduce, MPI_Ireduce, SUM(row->count), row->root);
  if (row->rank == row->root) consume_sum(row, row->in, row->count, 0, 0, row->ranks);
}

static void allreduce(Row *row) {
  write_message(row, 0);
  EITHER(MPI_Allreduce, MPI_Iallreduce, SUM(row->count));
  consume_sum(row, row->in, row->count, 0, 0, row->ranks);
}

static void scan(Row *row) {
  write_message(row, 0);
  EITHER(MPI_Scan, MPI_Iscan, SUM(row->count));
  consume_sum(row, row->in, row->count, 0, 0, row->rank + 1);
}

static void exscan(Row *row) {
  write_message(row, 0);
  EITHER(MPI_Exscan, MPI_Iexscan, SUM(row->count));
  if (row->rank > 0) consume_sum(row, row->in, row->count, 0, 0, row->rank);
}

static void reduce_scatter(Row *row) {
  for (int rank = 0, at = 0; row->touches && rank < row->ranks; at += row->counts[rank++])
    produce(row, row->out + at, row->counts[rank], rank);
  EITHER(MPI_Reduce_scatter, MPI_Ireduce_scatter, SUM(row->counts));
  consume_sum(row, row->in, row->counts[row->rank], row->rank, 0, row->ranks);
}

static void reduce_scatter_block(Row *row) {
  write_blocks(row);
  EITHER(MPI_Reduce_scatter_block, MPI_Ireduce_scatter_block, SUM(row->count));
  consume_sum(row, row->in, row->count, row->rank, 0, row->ranks);
}

static void gather(Row *row) {
  write_message(row, 0);
  EITHER(MPI_Gather, MPI_Igather, OUT(0), IN(0), row->root);
  if (row->rank == row->root) read_blocks(row, NULL, 0);
}

static void gatherv(Row *row) {
  write_message(row, 0);
  EITHER(MPI_Gatherv, MPI_Igatherv, row->out, row->counts[row->rank], MPI_FLOAT, row->in,
         row->counts, row->offsets, MPI_FLOAT, row->root);
  if (row->rank == row->root) read_blocks(row, row->counts, 0);
}

static void scatter(Row *row) {
  if (row->rank == row->root) write_blocks(row);
  EITHER(MPI_Scatter, MPI_Iscatter, OUT(0), IN(0), row->root);
  consume(row, row->in, row->count, row->rank, row->root);
}

static void scatterv(Row *row) {
  if (row->rank == row->root) write_blocks(row);
  EITHER(MPI_Scatterv, MPI_Iscatterv, row->out, row->counts, row->offsets, MPI_FLOAT, row->in,
         row->counts[row->rank], MPI_FLOAT, row->root);
  consume(row, row->in, row->counts[row->rank], row->rank, row->root);
}

static void allgather(Row *row) {
  write_message(row, 0);
  EITHER(MPI_Allgather, MPI_Iallgather, OUT(0), IN(0));
  read_blocks(row, NULL, 0);
}

static void allgatherv(Row *row) {
  write_message(row, 0);
  EITHER(MPI_Allgatherv, MPI_Iallgatherv, row->out, row->counts[row->rank], MPI_FLOAT, row->in,
         row->counts, row->offsets, MPI_FLOAT);
  read_blocks(row, row->counts, 0);
}

static void alltoall(Row *row) {
  write_blocks(row);
  EITHER(MPI_Alltoall, MPI_Ialltoall, OUT(0), IN(0));
  read_blocks(row, NULL, row->rank);
}

static void alltoallv(Row *row) {
  write_blocks(row);
  EITHER(MPI_Alltoallv, MPI_Ialltoallv, row->out, row->pair_counts, row->offsets, MPI_FLOAT,
         row->in, row->pair_counts, row->offsets, MPI_FLOAT);
  read_blocks(row, row->pair_counts, row->rank);
}

static void alltoallw(Row *row) {
  write_blocks(row);
  EITHER(MPI_Alltoallw, MPI_Ialltoallw, row->out, row->pair_counts, row->byte_offsets, row->types,
         row->in, row->pair_counts, row->byte_offsets, row->types);
  read_blocks(row, row->pair_counts, row->rank);
}

/* The tests and their variants */

enum {
  PAIRS = 1,
  ROUND_TRIP = 2,  /* Half a step is reported. */
  WINDOWED = 4,    /* One message's share of a step is reported. */
  TWO_BLOCKS = 8,  /* A buffer holds twice the size. */
  ALL_BLOCKS = 16, /* A buffer holds a block for each rank. */
  COLLECTIVE = 32, /* It also has a nonblocking form, whose name starts with `i`. */
  RATE = 64,       /* All pairs' messages in a second are reported, for 8 bytes. */
  THREADS = 128,
  ONE_SIDED = 256, /* Its window is created over memory from malloc, or else allocated. */
  NEIGHBOURS = 512, /* A buffer holds a block for each face. */
};

typedef struct {
  const char *name;
  void (*step)(Row *);
  int traits;
} Test;

static const Test TESTS[] = {
    {"pingpong", pingpong, PAIRS | ROUND_TRIP},
    {"ssend", ssend, PAIRS | ROUND_TRIP},
    {"probe", probe, PAIRS | ROUND_TRIP},
    {"polled", polled, PAIRS | ROUND_TRIP},
    {"strided", strided, PAIRS | ROUND_TRIP | TWO_BLOCKS},
    {"crossing", crossing, PAIRS},
    {"sendrecv", sendrecv, 0},
    {"exchange", exchange, TWO_BLOCKS},
    {"persistent", persistent, TWO_BLOCKS},
    {"faces", faces, NEIGHBOURS},
    {"faces_persistent", faces_persistent, NEIGHBOURS},
    {"anysource", anysource, 0},
    {"stream", stream, PAIRS | WINDOWED},
    {"bistream", bistream, PAIRS | WINDOWED},
    {"waitany", waitany, PAIRS | WINDOWED},
    {"processes", stream, PAIRS | WINDOWED | RATE},
    {"threads", stream, PAIRS | WINDOWED | RATE | THREADS},
    {"put", put, PAIRS | ONE_SIDED},
    {"get", get, PAIRS | ONE_SIDED},
    {"accumulate", accumulate, PAIRS | ONE_SIDED},
    {"fetch_and_op", fetch_and_op, PAIRS | ONE_SIDED},
    {"put_stream", put_stream, PAIRS | ONE_SIDED | WINDOWED},
    {"get_stream", get_stream, PAIRS | ONE_SIDED | WINDOWED},
    {"put_fence", put_fence, ONE_SIDED},
    {"barrier", barrier, COLLECTIVE},
    {"bcast", bcast, COLLECTIVE},
    {"reduce", reduce, COLLECTIVE},
    {"allreduce", allreduce, COLLECTIVE},
    {"scan", scan, COLLECTIVE},
    {"exscan", exscan, COLLECTIVE},
    {"reduce_scatter", reduce_scatter, COLLECTIVE | ALL_BLOCKS},
    {"reduce_scatter_block", reduce_scatter_block, COLLECTIVE | ALL_BLOCKS},
    {"gather", gather, COLLECTIVE | ALL_BLOCKS},
    {"gatherv", gatherv, COLLECTIVE | ALL_BLOCKS},
    {"scatter", scatter, COLLECTIVE | ALL_BLOCKS},
    {"scatterv", scatterv, COLLECTIVE | ALL_BLOCKS},
    {"allgather", allgather, COLLECTIVE | ALL_BLOCKS},
    {"allgatherv", allgatherv, COLLECTIVE | ALL_BLOCKS},
    {"alltoall", alltoall, COLLECTIVE | ALL_BLOCKS},
    {"alltoallv", alltoallv, COLLECTIVE | ALL_BLOCKS},
    {"alltoallw", alltoallw, COLLECTIVE | ALL_BLOCKS},
};

typedef struct {
  const char *name;
  bool touches, uses_alloc_mem, is_derived;
} Variant;

static const Variant VARIANTS[] = {
    {.name = "plain"},
    {.name = "touched", .touches = true},
    {.name = "alloc", .uses_alloc_mem = true},
    {.name = "alloc-touched", .uses_alloc_mem = true, .touches = true},
    {.name = "derived", .is_derived = true},
};

/* Options */

static const char USAGE[] =
    "usage: mpiexec -n RANKS sweep [OPTION VALUE]...\n"
    "  --tests     names or patterns, such as pingpong,i*gather*, or the groups p2p, rma,\n"
    "              blocking and nonblocking (default: all). `threads` runs only when named in\n"
    "              full, since it puts the whole run under MPI_THREAD_MULTIPLE.\n"
    "  --sizes     bytes, such as 8,100,4K-1M; a range has each power of two and 1.5 times it\n"
    "              (default: 8-4M)\n"
    "  --variants  of plain, touched, alloc, alloc-touched and derived (default: plain at every\n"
    "              size and the others at every third)\n"
    "  --row-ms    milliseconds for a row, which still takes at least four steps (default: 4)\n"
    "  --buffer    bytes in a rank's buffer; rows that need more are left out (default: 16M)\n";

static struct {
  const char *tests, *variants;
  long sizes[MOST_SIZES], buffer;
  int size_count;
  double row_seconds;
} options = {.tests = "*", .buffer = 16 << 20, .row_seconds = 0.004};

static void refuse(const char *word, int length, const char *why) {
  fprintf(stderr, "sweep: `%.*s` %s; see --help\n", length, word, why);
  exit(2);
}

/* The item after the first in a list with commas, or NULL. */
static const char *next_item(const char *list) {
  const char *comma = strchr(list, ',');
  return comma ? comma + 1 : NULL;
}

static bool item_matches(const char *item, const char *name, bool may_be_pattern) {
  char pattern[64];
  snprintf(pattern, sizeof pattern, "%.*s", (int)strcspn(item, ","), item);
  return !(may_be_pattern ? fnmatch(pattern, name, 0) : strcmp(pattern, name));
}

static bool item_selects(const char *item, const Test *test, bool is_nonblocking) {
  if (test->traits & THREADS) return !is_nonblocking && item_matches(item, test->name, false);
  if (is_nonblocking && !(test->traits & COLLECTIVE)) return false;
  const char *group = is_nonblocking ? "nonblocking" : "blocking";
  if (!(test->traits & COLLECTIVE)) group = test->traits & ONE_SIDED ? "rma" : "p2p";
  char name[64];
  snprintf(name, sizeof name, "%s%s", is_nonblocking ? "i" : "", test->name);
  return item_matches(item, name, true) || item_matches(item, group, false);
}

static bool wants_test(const Test *test, bool is_nonblocking) {
  for (const char *item = options.tests; item; item = next_item(item))
    if (item_selects(item, test, is_nonblocking)) return true;
  return false;
}

static bool wants_variant(const Variant *variant, int size_index) {
  if (!options.variants) return variant == VARIANTS || size_index % 3 == 0;
  for (const char *item = options.variants; item; item = next_item(item))
    if (item_matches(item, variant->name, true)) return true;
  return false;
}

static long parse_bytes(const char *text, const char *may_follow, char **end) {
  long number = strtol(text, end, 10);
  int shift = **end == 'K' ? 10 : **end == 'M' ? 20 : 0;
  *end += shift > 0;
  if (number <= 0 || number > 1 << (30 - shift) || (number << shift) % sizeof(float) ||
      !strchr(may_follow, **end))
    refuse(text, strcspn(text, ","), "is not a multiple of 4 bytes from 4 to 1024M");
  return number << shift;
}

static void parse_sizes(const char *list) {
  options.size_count = 0;
  for (const char *item = list; item; item = next_item(item)) {
    char *end;
    long low = parse_bytes(item, ",-", &end);
    long high = *end == '-' ? parse_bytes(end + 1, ",", &end) : low;
    if (high < low) refuse(item, strcspn(item, ","), "is an empty range");
    for (long size = low, power = 8; size <= high;) {
      if (options.size_count == MOST_SIZES) refuse(list, strlen(list), "has too many sizes");
      options.sizes[options.size_count++] = size;
      while (power <= size) power *= 2;
      size = power > 8 && size < power / 4 * 3 ? power / 4 * 3 : power;
    }
  }
}

static void check_names(void) {
  for (const char *item = options.tests; item; item = next_item(item)) {
    bool is_known = false;
    for (int i = 0; i < 2 * LENGTH(TESTS); i++)
      is_known |= item_selects(item, TESTS + i / 2, i % 2);
    if (!is_known) refuse(item, strcspn(item, ","), "names no test");
  }
  for (const char *item = options.variants; item; item = next_item(item)) {
    bool is_known = false;
    for (int i = 0; i < LENGTH(VARIANTS); i++)
      is_known |= item_matches(item, VARIANTS[i].name, true);
    if (!is_known) refuse(item, strcspn(item, ","), "names no variant");
  }
}

static void print_help(void) {
  printf("%stests, with `i` before a collective for its nonblocking form:", USAGE);
  for (int i = 0; i < LENGTH(TESTS); i++) printf("%s%s", i % 7 ? " " : "\n  ", TESTS[i].name);
  printf("\n");
}

static void parse_options(char **words) {
  parse_sizes("8-4M");
  for (; *words; words += 2) {
    char *name = words[0], *value = words[1], *end;
    if (!strcmp(name, "--help")) print_help(), exit(0);
    else if (!value) refuse(name, strlen(name), "is not an option with its value");
    else if (!strcmp(name, "--tests")) options.tests = value;
    else if (!strcmp(name, "--variants")) options.variants = value;
    else if (!strcmp(name, "--sizes")) parse_sizes(value);
    else if (!strcmp(name, "--buffer")) options.buffer = parse_bytes(value, "", &end);
    else if (!strcmp(name, "--row-ms")) {
      options.row_seconds = strtod(value, &end) / 1e3;
      if (*end || !(options.row_seconds > 0 && options.row_seconds < 1e4))
        refuse(value, strlen(value), "is not a time in milliseconds");
    } else refuse(name, strlen(name), "is not an option");
  }
  check_names();
}

/* Timing */

static void repeat(const Test *test, Row *row, long steps) {
  if (test->traits & PAIRS && row->partner == MPI_PROC_NULL) return;
  for (long i = 0; i < steps; i++) {
    row->step++;
    if (++row->root == row->ranks) row->root = 0;
    test->step(row);
  }
}

/* A thread of rank 0 or 1, which stands in for one rank of a pair and takes that rank's cores. */
typedef struct {
  _Alignas(128) Row row;
  cpu_set_t cores;
  pthread_t thread;
  const Test *test;
  long steps;
} Worker;

static Worker *workers;
static int worker_count;

static void *work(void *argument) {
  Worker *worker = argument;
  require(!sched_setaffinity(0, sizeof worker->cores, &worker->cores), "cannot bind a thread");
  repeat(worker->test, &worker->row, worker->steps);
  return NULL;
}

static void run(const Test *test, Row *row, long steps) {
  if (!(test->traits & THREADS)) {
    repeat(test, row, steps);
    return;
  }
  for (Worker *worker = workers; worker < workers + worker_count; worker++) {
    worker->test = test, worker->steps = steps, worker->row.touches = row->touches;
    require(!pthread_create(&worker->thread, NULL, work, worker), "cannot start a thread");
  }
  for (int i = 0; i < worker_count; i++) pthread_join(workers[i].thread, NULL);
}

static double timed(const Test *test, Row *row, long steps) {
  MPI_Barrier(row->comm);
  double start = MPI_Wtime();
  run(test, row, steps);
  double own = MPI_Wtime() - start, slowest;
  MPI_Allreduce(&own, &slowest, 1, MPI_DOUBLE, MPI_MAX, row->comm);
  return slowest;
}

static int ascending(const void *left, const void *right) {
  double a = *(const double *)left, b = *(const double *)right;
  return (a > b) - (a < b);
}

/* Each round's length comes from the one before. Those that prove too short only warm up. */
static double seconds_per_step(const Test *test, Row *row) {
  double budget = options.row_seconds * (test->traits & RATE ? RATE_TIME : 1);
  double rounds[MOST_ROUNDS], goal = budget / MOST_ROUNDS, spent = 0;
  int done = 0;
  for (long steps = 1; done < FEWEST_ROUNDS || (done < MOST_ROUNDS && spent < budget);) {
    double seconds = timed(test, row, steps);
    spent += seconds;
    if (seconds >= goal / 2) rounds[done++] = seconds / steps;
    steps = seconds * 16 < goal ? steps * 16 : 1 + steps * goal / seconds;
  }
  row->touches = true;
  run(test, row, 1);
  qsort(rounds, done, sizeof *rounds, ascending);
  return rounds[(done - 1) / 2];
}

/* Rows */

static Row row_on(MPI_Comm comm, float *out, float *in, int bytes) {
  Row row = {.comm = comm, .out = out, .in = in, .count = bytes / sizeof(float)};
  MPI_Comm_rank(comm, &row.rank);
  MPI_Comm_size(comm, &row.ranks);
  row.left = (row.rank + row.ranks - 1) % row.ranks, row.right = (row.rank + 1) % row.ranks;
  row.partner = (row.rank ^ 1) < row.ranks ? row.rank ^ 1 : MPI_PROC_NULL;
  row.window = bytes <= WINDOW_BYTES / WINDOW ? WINDOW : WINDOW_BYTES / bytes;
  if (row.window < 2) row.window = 2;
  return row;
}

/* In the v and w forms, every other block is a quarter shorter and leaves a gap. */
static void make_blocks(Row *row) {
  int ranks = row->ranks, shorter = row->count - row->count / 4;
  row->counts = allocate(4 * ranks * sizeof(int));
  row->pair_counts = row->counts + ranks;
  row->offsets = row->counts + 2 * ranks, row->byte_offsets = row->counts + 3 * ranks;
  row->types = allocate(ranks * sizeof(MPI_Datatype));
  for (int rank = 0; rank < ranks; rank++) {
    row->counts[rank] = rank % 2 ? shorter : row->count;
    row->pair_counts[rank] = (rank + row->rank) % 2 ? row->count : shorter;
    row->offsets[rank] = rank * row->count;
    row->byte_offsets[rank] = row->offsets[rank] * sizeof(float);
    row->types[rank] = MPI_FLOAT;
  }
}

static void expose(const Test *test, Row *row) {
  MPI_Aint bytes = sizeof(float) * row->count * (test->traits & WINDOWED ? row->window : 1);
  if (row->uses_alloc_mem)
    MPI_Win_allocate(bytes, sizeof(float), MPI_INFO_NULL, row->comm, &row->in, &row->exposed);
  else MPI_Win_create(row->in, bytes, sizeof(float), MPI_INFO_NULL, row->comm, &row->exposed);
  memset(row->in, 0x3f, bytes);
  MPI_Barrier(row->comm);
  if (test->step == put_fence) MPI_Win_fence(0, row->exposed);
  else MPI_Win_lock_all(0, row->exposed);
}

static double measure_processes(const Test *test, Row *row) {
  if (test->traits & ONE_SIDED) expose(test, row);
  if (test->traits & ALL_BLOCKS) make_blocks(row);
  if (test->step == persistent) make_persistent(row);
  if (test->traits & NEIGHBOURS) make_faces(row);
  if (test->step == strided) {
    MPI_Type_vector(row->count / STRIDED_FLOATS, STRIDED_FLOATS, 2 * STRIDED_FLOATS, MPI_FLOAT,
                    &row->strided);
    MPI_Type_commit(&row->strided);
  }
  double seconds = seconds_per_step(test, row);
  if (test->step == strided) MPI_Type_free(&row->strided);
  for (int i = 0; test->step == persistent && i < 4; i++) MPI_Request_free(row->persistent + i);
  if (test->traits & ONE_SIDED && test->step != put_fence) MPI_Win_unlock_all(row->exposed);
  if (test->traits & ONE_SIDED) MPI_Win_free(&row->exposed);
  if (test->traits & NEIGHBOURS) MPI_Request_free(row->persistent), MPI_Comm_free(&row->comm);
  free(row->counts), free(row->types);
  return seconds;
}

/* Ranks 0 and 1 run a pair of threads for each pair of ranks, while the other ranks sleep. */
static double measure_threads(const Test *test, Row *all) {
  cpu_set_t own, *cores = allocate(all->ranks * sizeof own);
  require(!sched_getaffinity(0, sizeof own, &own), "cannot list the cores");
  MPI_Allgather(&own, sizeof own, MPI_BYTE, cores, sizeof own, MPI_BYTE, all->comm);
  MPI_Comm pair;
  MPI_Comm_split(all->comm, all->rank < 2 ? 0 : MPI_UNDEFINED, 0, &pair);
  MPI_Comm *comms = allocate(all->ranks / 2 * sizeof(MPI_Comm));
  for (int i = 0; i < all->ranks / 2; i++) MPI_Comm_dup(all->comm, comms + i);
  double seconds = 0;
  if (all->rank < 2) {
    int bytes = all->count * sizeof(float), floats = 2 * all->window * all->count;
    worker_count = all->ranks / 2;
    workers = aligned_alloc(_Alignof(Worker), worker_count * sizeof(Worker));
    require(workers, "out of memory");
    for (int i = 0; i < worker_count; i++) {
      /* Half of it is a gap, so that no two threads share a cache line. */
      float *buffer = memset(allocate(floats * sizeof(float)), 0, floats * sizeof(float));
      workers[i].row = row_on(comms[i], buffer, buffer, bytes);
      workers[i].cores = cores[2 * i + all->rank];
    }
    Row row = row_on(pair, NULL, NULL, bytes);
    seconds = seconds_per_step(test, &row);
    for (int i = 0; i < worker_count; i++) free(workers[i].row.in);
    free(workers);
    MPI_Comm_free(&pair);
  }
  MPI_Request request;
  MPI_Ibarrier(all->comm, &request);
  for (int done = 0; !done; usleep(5000)) MPI_Test(&request, &done, MPI_STATUS_IGNORE);
  for (int i = 0; i < all->ranks / 2; i++) MPI_Comm_free(comms + i);
  free(comms), free(cores);
  return seconds;
}

static bool fits(const Test *test, const Row *row) {
  long blocks = test->traits & ALL_BLOCKS ? row->ranks
                : test->traits & WINDOWED ? row->window
                : test->traits & NEIGHBOURS ? FACES
                : test->traits & TWO_BLOCKS ? 2 : 1;
  if (test->step == strided && (row->count % STRIDED_FLOATS || row->count == STRIDED_FLOATS))
    return false;
  return blocks * row->count * (long)sizeof(float) <= options.buffer;
}

static int world_rank;
static MPI_Comm reversed;
/* To send from and to receive in: first from malloc, then from MPI_Alloc_mem. */
static float *buffers[2][2];
/* A test's first row runs twice, since a library connects and touches its queues on first use. */
static bool is_warm;

static void measure(const Test *test, bool is_nonblocking, const Variant *variant, int bytes) {
  static unsigned rows;
  float **pair = buffers[variant->uses_alloc_mem];
  Row row = row_on(variant->is_derived ? reversed : MPI_COMM_WORLD, pair[0], pair[1], bytes);
  if (!fits(test, &row)) return;
  row.touches = variant->touches, row.is_nonblocking = is_nonblocking;
  row.uses_alloc_mem = variant->uses_alloc_mem;
  /* So that what one row leaves in a buffer does not pass the next one's check. */
  row.step = ++rows * 101, row.root = rows % row.ranks;
  snprintf(row_name, sizeof row_name, "%s%s%s%s,host,%d", is_nonblocking ? "i" : "", test->name,
           variant == VARIANTS ? "" : "/", variant == VARIANTS ? "" : variant->name, bytes);
  double (*measure_row)(const Test *, Row *) =
      test->traits & THREADS ? measure_threads : measure_processes;
  if (!is_warm) {
    Row first = row;
    first.step += 50;
    measure_row(test, &first);
    is_warm = true;
  }
  double seconds = measure_row(test, &row);
  seconds /= test->traits & WINDOWED ? row.window : test->traits & ROUND_TRIP ? 2 : 1;
  if (world_rank != 0) return;
  if (test->traits & RATE) printf("%s,%.4g,Mmsg/s\n", row_name, row.ranks / 2 / seconds / 1e6);
  else printf("%s,%.4g,us\n", row_name, seconds * 1e6);
}

static void sweep(const Test *test, bool is_nonblocking) {
  is_warm = false;
  if (test->traits & RATE) measure(test, false, VARIANTS, 8);
  for (const Variant *variant = VARIANTS; variant < VARIANTS + LENGTH(VARIANTS); variant++) {
    if (test->step == barrier) {
      if (!variant->touches && !variant->uses_alloc_mem && wants_variant(variant, 0))
        measure(test, is_nonblocking, variant, 0);
    } else if (test->traits & ONE_SIDED) {
      /* Both kinds of window are common, so both run at every size. */
      if (variant->touches || variant->is_derived || !wants_variant(variant, 0)) continue;
      if (test->step == fetch_and_op) measure(test, false, variant, sizeof(long));
      for (int i = 0; test->step != fetch_and_op && i < options.size_count; i++)
        measure(test, false, variant, options.sizes[i]);
    } else if (!(test->traits & RATE)) {
      for (int i = 0; i < options.size_count; i++)
        if (wants_variant(variant, i)) measure(test, is_nonblocking, variant, options.sizes[i]);
    }
  }
  /* Only now, so that no launcher wakes to pass a line on while a row is timed. */
  fflush(stdout);
}

int main(int argc, char **argv) {
  parse_options(argv + 1);
  int level = MPI_THREAD_SINGLE, provided, ranks;
  for (int i = 0; i < LENGTH(TESTS); i++)
    if (TESTS[i].traits & THREADS && wants_test(TESTS + i, false)) level = MPI_THREAD_MULTIPLE;
  MPI_Init_thread(&argc, &argv, level, &provided);
  static char lines[1 << 16];
  setvbuf(stdout, lines, _IOFBF, sizeof lines);
  MPI_Comm_rank(MPI_COMM_WORLD, &world_rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  require(ranks >= 2, "needs two ranks or more");
  require(provided >= level, "the library lacks MPI_THREAD_MULTIPLE");
  MPI_Comm_split(MPI_COMM_WORLD, 0, ranks - world_rank, &reversed);
  for (int i = 0; i < 2; i++) {
    buffers[0][i] = allocate(options.buffer);
    MPI_Alloc_mem(options.buffer, MPI_INFO_NULL, &buffers[1][i]);
    /* Written, so that each page is real. A compiler may drop a fill with zeros. */
    for (int kind = 0; kind < 2; kind++) memset(buffers[kind][i], 0x3f, options.buffer);
  }
  for (int is_nonblocking = 0; is_nonblocking < 2; is_nonblocking++)
    for (const Test *test = TESTS; test < TESTS + LENGTH(TESTS); test++)
      if (wants_test(test, is_nonblocking)) sweep(test, is_nonblocking);
  for (int i = 0; i < 2; i++) free(buffers[0][i]), MPI_Free_mem(buffers[1][i]);
  MPI_Comm_free(&reversed);
  return MPI_Finalize();
}

/* Messages, derived types, collectives and files on each pair of kinds of memory.
 * `any_memory host` uses the heap alone; `cuda` and `level-zero` add device and managed memory.
 * With `large` after that, it sends only 4 GiB + 1 bytes, of host and then of device memory.
 * With `spawn` there, it runs on its own ranks and two that they spawn. */
#include <dlfcn.h>
#include <mpi.h>
#include <stdint.h>

static MPI_Comm world = MPI_COMM_WORLD;
#define WORLD world
#include "../file.h"

enum Kind { HOST, DEVICE, MANAGED, KINDS };
enum { ROOM = 1 << 21, BYTES = ROOM * sizeof(int), GAP = -1 };
static const char *NAMES[] = {"host", "device", "managed"};

static void *driver, *context, *device, *copies;
static int is_cuda, *out, *in, mirror[ROOM];

typedef int Function(uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t);
#define CALL(...) CALL_WITH(__VA_ARGS__, 0, 0, 0, 0, 0, 0, 0)
#define CALL_WITH(name, a, b, c, d, e, f, g, ...)                                           \
    CHECK(!((Function *)dlsym(driver, name))((uintptr_t)(a), (uintptr_t)(b), (uintptr_t)(c), \
                                             (uintptr_t)(d), (uintptr_t)(e), (uintptr_t)(f), \
                                             (uintptr_t)(g)))

/* Level Zero's descriptors all start alike. */
typedef struct {
    uint32_t type;
    void *next;
    uint32_t fields[6];
} Descriptor;

static void open_gpu(void) {
    driver = dlopen(is_cuda ? "libcuda.so.1" : "libze_loader.so.1", RTLD_NOW);
    CHECK(driver);
    if (is_cuda) {
        CALL("cuInit", 0);
        CALL("cuDevicePrimaryCtxRetain", &context, 0);
        CALL("cuCtxSetCurrent", context);
        return;
    }
    void *platform;
    uint32_t one = 1;
    Descriptor of_context = {0xd}, synchronous = {0xe, NULL, {0, 0, 0, 1}};
    CALL("zeInit", 0);
    CALL("zeDriverGet", &one, &platform);
    CALL("zeDeviceGet", platform, &one, &device);
    CALL("zeContextCreate", platform, &of_context, &context);
    CALL("zeCommandListCreateImmediate", context, device, &synchronous, &copies);
}

static int *allocate(enum Kind kind, size_t bytes) {
    void *start;
    Descriptor on_device = {0x15}, on_host = {0x16};
    if (kind == HOST) start = malloc(bytes);
    else if (is_cuda) CALL(kind == DEVICE ? "cuMemAlloc_v2" : "cuMemAllocManaged", &start, bytes, 1);
    else if (kind == DEVICE) CALL("zeMemAllocDevice", context, &on_device, bytes, 64, device, &start);
    else CALL("zeMemAllocShared", context, &on_device, &on_host, bytes, 64, device, &start);
    return start;
}

static void copy(int *to, const int *from, int count) {
    size_t bytes = count * sizeof *to;
    if (!driver) memcpy(to, from, bytes);
    else if (!is_cuda) CALL("zeCommandListAppendMemoryCopy", copies, to, from, bytes);
    else CALL("cuMemcpy", to, from, bytes), CALL("cuCtxSynchronize", 0);
}

static int value(int of_rank, int index) { return 7 * index + of_rank; }

static void prepare(int count) {
    for (int i = 0; i < count; i++) mirror[i] = value(rank, i);
    copy(out, mirror, count);
    for (int i = 0; i < count; i++) mirror[i] = GAP;
    copy(in, mirror, count);
}

static void compare(int line, int index, int wanted) {
    if (mirror[index] == wanted) return;
    fprintf(stderr, "rank %d, line %d: [%d] is %d, not %d\n", rank, line, index, mirror[index], wanted);
    exit(1);
}

/* Checks element `i` of the input buffer, for each `i` below `count`. */
#define EXPECT(count, wanted) \
    for (int i = (copy(mirror, in, count), 0); i < (count); i++) compare(__LINE__, i, wanted)

/* `count` ints in blocks of four, each followed by a gap as long. */
static MPI_Datatype blocks(int count, int stride) {
    MPI_Datatype type;
    MPI_Type_vector(count / 4, 4, stride, MPI_INT, &type);
    MPI_Type_commit(&type);
    return type;
}

static int is_gap(int index) { return index / 4 % 2; }
static int packed(int index) { return index / 8 * 4 + index % 4; }
static int spread(int index) { return index / 4 * 8 + index % 4; }

static void shift(const void *from, int sent, MPI_Datatype sent_type, int count, MPI_Datatype type) {
    MPI_Sendrecv(from, sent, sent_type, next, 1, in, count, type, previous, 1, WORLD, MPI_STATUS_IGNORE);
}

/* A window of requests, one of whose receives is too short and one cancelled. */
static void window(int n) {
    enum { COUNT = 8, SHORT = 5, CANCELLED = 2 * COUNT };
    MPI_Request requests[CANCELLED + 1];
    MPI_Status statuses[CANCELLED + 1];
    int count, class, is_cancelled;
    prepare(COUNT * n);
    for (int i = 0; i < COUNT; i++)
        MPI_Irecv(in + i * n, n - (i == SHORT), MPI_INT, previous, 2, WORLD, requests + 2 * i);
    MPI_Irecv(in + COUNT * n, n, MPI_INT, previous, 3, WORLD, requests + CANCELLED);
    MPI_Cancel(requests + CANCELLED);
    MPI_Barrier(WORLD);
    for (int i = 0; i < COUNT; i++)
        MPI_Isend(out + i * n, n, MPI_INT, next, 2, WORLD, requests + 2 * i + 1);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Error_class(MPI_Waitall(CANCELLED + 1, requests, statuses), &class);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
    CHECK(class == MPI_ERR_IN_STATUS);
    for (int i = 0; i < CANCELLED; i++) {
        MPI_Error_class(statuses[i].MPI_ERROR, &class);
        CHECK(class == (i == 2 * SHORT ? MPI_ERR_TRUNCATE : MPI_SUCCESS));
    }
    MPI_Get_count(statuses, MPI_INT, &count);
    MPI_Test_cancelled(statuses + CANCELLED, &is_cancelled);
    CHECK(count == n && statuses[0].MPI_SOURCE == previous && is_cancelled);
    EXPECT(COUNT * n, i == (SHORT + 1) * n - 1 ? GAP : value(previous, i));
}

static void messages(int n) {
    window(n);
    MPI_Datatype gaps = blocks(n, 8), backwards = blocks(n, -4);
    prepare(n + 1), shift(out, n, MPI_INT, n + 1, MPI_INT);
    EXPECT(n + 1, i < n ? value(previous, i) : GAP);
    prepare(2 * n), shift(out, 1, gaps, 1, gaps);
    EXPECT(2 * n, is_gap(i) ? GAP : value(previous, i));
    prepare(2 * n), shift(out, n / 2, MPI_INT, 1, gaps);
    EXPECT(2 * n, is_gap(i) || packed(i) >= n / 2 ? GAP : value(previous, packed(i)));
    prepare(n), shift(out + n - 4, 1, backwards, n, MPI_INT);
    EXPECT(n, value(previous, n - 4 - i / 4 * 4 + i % 4));

    int position = 0;
    prepare(2 * n), MPI_Pack(out, 1, gaps, in, BYTES, &position, WORLD);
    EXPECT(2 * n, i < n ? value(rank, spread(i)) : GAP);
    prepare(2 * n), position = 0, MPI_Unpack(out, BYTES, &position, in, 1, gaps, WORLD);
    EXPECT(2 * n, is_gap(i) ? GAP : value(rank, packed(i)));
    MPI_Type_free(&gaps), MPI_Type_free(&backwards);
}

/* One type names the program's data, the buffer and the stack. */
static void addresses(void) {
    static int first;
    int last = value(rank, 2);
    MPI_Aint places[3];
    MPI_Datatype scattered;
    first = value(rank, 0);
    MPI_Get_address(&first, places), MPI_Get_address(out + 1, places + 1);
    MPI_Get_address(&last, places + 2);
    MPI_Type_create_hindexed_block(3, 1, places, MPI_INT, &scattered);
    MPI_Type_commit(&scattered);
    prepare(3), shift(MPI_BOTTOM, 1, scattered, 3, MPI_INT);
    EXPECT(3, value(previous, i));
    MPI_Type_free(&scattered);
}

static void collectives(int n) {
    MPI_Datatype gaps = blocks(n, 8);
    MPI_Request request;
    int ranks_sum = size * (size - 1) / 2;
    prepare(n), MPI_Allreduce(out, in, n, MPI_INT, MPI_SUM, WORLD);
    EXPECT(n, size * value(0, i) + ranks_sum);
    prepare(n), copy(in, out, n), MPI_Allreduce(MPI_IN_PLACE, in, n, MPI_INT, MPI_MAX, WORLD);
    EXPECT(n, value(size - 1, i));
    prepare(2 * n), MPI_Iallreduce(out, in, 1, gaps, MPI_SUM, WORLD, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    EXPECT(2 * n, is_gap(i) ? GAP : size * value(0, i) + ranks_sum);
    prepare(2 * n), MPI_Bcast(rank ? in : out, 1, gaps, 0, WORLD);
    EXPECT(2 * n, is_gap(i) || !rank ? GAP : value(0, i));
    prepare(size * n), MPI_Allgather(out, 1, gaps, in, n, MPI_INT, WORLD);
    EXPECT(size * n, value(i / n, spread(i % n)));
    prepare(size * n), MPI_Alltoall(out, n, MPI_INT, in, n, MPI_INT, WORLD);
    EXPECT(size * n, value(i / n, rank * n + i % n));
    MPI_Type_free(&gaps);
}

/* Two partitions arrive in one item with gaps. */
static void partitioned(int n) {
    MPI_Datatype gaps = blocks(n, 8);
    MPI_Request requests[2];
    MPI_Precv_init(in, 1, 1, gaps, previous, 0, WORLD, MPI_INFO_NULL, requests);
    MPI_Psend_init(out, 2, n / 2, MPI_INT, next, 0, WORLD, MPI_INFO_NULL, requests + 1);
    MPI_Type_free(&gaps);
    for (int round = 0; round < 2; round++) {
        prepare(2 * n), MPI_Startall(2, requests);
        MPI_Pready(1, requests[1]), MPI_Pready(0, requests[1]);
        MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
        EXPECT(2 * n, is_gap(i) ? GAP : value(previous, packed(i)));
    }
    MPI_Request_free(requests), MPI_Request_free(requests + 1);
}

/* Four faces of a ring that is one rank thick, each received with gaps. */
static void neighbours(int n) {
    int lens[] = {size, 1}, periods[] = {1, 1}, sources[] = {previous, next, rank, rank};
    MPI_Datatype gaps = blocks(n, 8), face;
    MPI_Comm ring;
    MPI_Request request;
    MPI_Cart_create(WORLD, 2, lens, periods, 0, &ring);
    MPI_Type_create_resized(gaps, 0, 2 * n * sizeof(int), &face), MPI_Type_commit(&face);
    MPI_Neighbor_alltoall_init(out, n, MPI_INT, in, 1, face, ring, MPI_INFO_NULL, &request);
    for (int round = 0; round < 3; round++) {
        prepare(8 * n);
        if (round) MPI_Start(&request), MPI_Wait(&request, MPI_STATUS_IGNORE);
        else MPI_Neighbor_alltoall(out, n, MPI_INT, in, 1, face, ring);
        EXPECT(8 * n, is_gap(i) ? GAP : value(sources[i / (2 * n)], (i / (2 * n) ^ 1) * n + packed(i) % n));
    }
    MPI_Request_free(&request), MPI_Comm_free(&ring), MPI_Type_free(&gaps), MPI_Type_free(&face);
}

/* The ranks' blocks alternate in a file, and each rank reads the next one's. */
static void files(int n) {
    MPI_Datatype gaps = blocks(n, 8);
    MPI_Request request;
    MPI_File file = open_small(scratch_path(), NEW);
    prepare(2 * n), view_blocks(file, 100 * rank, 100, 100 * size);
    OK(MPI_File_write_all(file, out, 1, gaps, MPI_STATUS_IGNORE));
    view_blocks(file, 100 * next, 100, 100 * size);
    OK(MPI_File_iread_all(file, in, n, MPI_INT, &request) || MPI_Wait(&request, MPI_STATUS_IGNORE));
    EXPECT(n, value(next, spread(i)));
    OK(MPI_File_iwrite_at(file, 0, out, n, MPI_INT, &request) || MPI_Wait(&request, MPI_STATUS_IGNORE));
    prepare(2 * n), OK(MPI_File_read_at(file, 0, in, 1, gaps, MPI_STATUS_IGNORE));
    EXPECT(2 * n, is_gap(i) ? GAP : value(rank, packed(i)));
    OK(MPI_File_close(&file));
    MPI_Type_free(&gaps);
}

/* Through the large-count calls. Every int differs, and one byte follows the last. */
static void large(enum Kind kind) {
    const MPI_Count ints = (MPI_Count)1 << 30, bytes = 4 * ints + 1;
    MPI_Count received;
    MPI_Status status;
    int *whole = allocate(kind, bytes + 3);
    CHECK(whole);
    if (rank == 1) {
        copy(whole + ints, &(int){0}, 1);
        MPI_Recv_c(whole, bytes + 3, MPI_BYTE, 0, 2, WORLD, &status);
        MPI_Get_count_c(&status, MPI_BYTE, &received);
        CHECK(received == bytes);
    }
    for (int first = 0; first < ints; first += ROOM) {
        if (rank == 1) copy(mirror, whole + first, ROOM);
        for (int i = 0; i < ROOM; i++)
            if (rank == 0) mirror[i] = first + i;
            else compare(__LINE__, i, first + i);
        if (rank == 0) copy(whole + first, mirror, ROOM);
    }
    if (rank == 0) copy(whole + ints, &(int){GAP}, 1), MPI_Send_c(whole, bytes, MPI_BYTE, 1, 2, WORLD);
    else copy(mirror, whole + ints, 1), compare(__LINE__, 0, 0xff);
    if (kind == HOST) free(whole);
    if (rank == 1) printf("%lld bytes of %s memory arrived\n", (long long)received, NAMES[kind]);
}

int main(int argc, char **argv) {
    CHECK(argc == 2 || (argc == 3 && (!strcmp(argv[2], "large") || !strcmp(argv[2], "spawn"))));
    is_cuda = !strcmp(argv[1], "cuda");
    if (strcmp(argv[1], "host")) open_gpu();
    start(MPI_THREAD_SINGLE);
    if (argc == 3 && !strcmp(argv[2], "spawn")) {
        MPI_Comm others;
        MPI_Comm_get_parent(&others);
        if (others == MPI_COMM_NULL)
            MPI_Comm_spawn(argv[0], argv + 1, 2, MPI_INFO_NULL, 0, WORLD, &others, MPI_ERRCODES_IGNORE);
        MPI_Intercomm_merge(others, 0, &world);
        find_place();
    } else if (argc == 3) {
        CHECK(size == 2);
        large(HOST);
        if (driver) large(DEVICE);
        return MPI_Finalize();
    }
    int kinds = driver ? KINDS : 1, *outs[KINDS], *ins[KINDS], counts[] = {8, 3000, 100000};
    CHECK(size >= 2 && size * counts[2] <= ROOM);
    for (int kind = 0; kind < kinds; kind++) outs[kind] = allocate(kind, BYTES), ins[kind] = allocate(kind, BYTES);
    for (int pair = 0; pair < kinds * kinds; pair++) {
        out = outs[pair / kinds], in = ins[pair % kinds];
        if (!rank) printf("%s to %s\n", NAMES[pair / kinds], NAMES[pair % kinds]), fflush(stdout);
        addresses();
        for (int i = 0; i < 3; i++) messages(counts[i]), collectives(counts[i]);
        for (int i = 0; i < 3; i++) partitioned(counts[i]), neighbours(counts[i]);
        files(counts[0]), files(counts[1]), files(10 * counts[1]);
    }
    MPI_Finalize();
    if (!rank) printf("test result: ok. %d passed; 0 failed; 0 ignored\n", kinds * kinds);
}

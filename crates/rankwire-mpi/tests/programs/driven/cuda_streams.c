/* MPICH's enqueued calls round a ring, on a CUDA stream and then as a graph. */
#include <dlfcn.h>

#include "../check.h"
#include "rankwire.cuh"

#define CUDA(name, ...) CHECK(!((int (*)())dlsym(cuda, #name))(__VA_ARGS__))

enum { ROOM = 1 << 20 };
static void *cuda, *stream;
static int next, last, *out, *in, *sum, mirror[ROOM];
static MPI_Comm comm;

static void expect(const int *data, int count, int value) {
    CUDA(cuStreamSynchronize, stream);
    CUDA(cuMemcpy, mirror, data, count * sizeof(int));
    for (int i = 0; i < count; i++) CHECK(mirror[i] == value);
}

static void step(int count, MPI_Status *statuses) {
    MPI_Request requests[3];
    MPIX_Irecv_enqueue(in, ROOM, MPI_INT, last, 5, comm, requests);
    MPIX_Isend_enqueue(out, count, MPI_INT, next, 5, comm, requests + 1);
    MPIX_Irecv_enqueue(sum, 1, MPI_INT, MPI_PROC_NULL, 5, comm, requests + 2);
    MPIX_Waitall_enqueue(3, requests, statuses);
    CHECK(requests[0] == MPI_REQUEST_NULL && requests[2] == MPI_REQUEST_NULL);
    MPIX_Allreduce_enqueue(in, sum, count, MPI_INT, MPI_SUM, comm);
}

static void check_steps(int rank, int size, int count) {
    void *graph, *runnable;
    MPI_Status statuses[3];
    int came, ranks_sum = size * (size - 1) / 2;
    CUDA(cuMemsetD32Async, out, rank, (size_t)count, stream);
    step(count, statuses);
    expect(in, count, last), expect(sum, count, ranks_sum);
    MPI_Get_count(statuses, MPI_INT, &came);
    CHECK(came == count && statuses[0].MPI_SOURCE == last && statuses[0].MPI_TAG == 5);

    CUDA(cuStreamBeginCapture_v2, stream, 0);
    step(count, MPI_STATUSES_IGNORE);
    CUDA(cuStreamEndCapture, stream, &graph);
    CUDA(cuGraphInstantiateWithFlags, &runnable, graph, 0L);
    for (int launch = 1; launch < 5; launch++) {
        CUDA(cuMemsetD32Async, out, rank + launch, (size_t)count, stream);
        CUDA(cuGraphLaunch, runnable, stream);
        expect(in, count, last + launch), expect(sum, count, ranks_sum + size * launch);
    }
    CUDA(cuGraphExecDestroy, runnable);
}

int main(void) {
    int rank, size, token = -1;
    void *context;
    MPI_Info info;
    MPIX_Stream handle;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank), MPI_Comm_size(MPI_COMM_WORLD, &size);
    next = (rank + 1) % size, last = (rank + size - 1) % size;
    CHECK(cuda = dlopen("libcuda.so.1", RTLD_NOW));
    CUDA(cuInit, 0);
    CUDA(cuDevicePrimaryCtxRetain, &context, 0);
    CUDA(cuCtxSetCurrent, context);
    CUDA(cuStreamCreate, &stream, 1);
    CUDA(cuMemAlloc_v2, &out, 3 * sizeof mirror);
    in = out + ROOM, sum = in + ROOM;
    MPI_Info_create(&info);
    MPI_Info_set(info, "type", "cudaStream_t");
    MPIX_Info_set_hex(info, "value", &stream, sizeof stream);
    MPIX_Stream_create(info, &handle);
    MPIX_Stream_comm_create(MPI_COMM_WORLD, handle, &comm);
    check_steps(rank, size, 3), check_steps(rank, size, ROOM);

    /* Host memory, in the stream's order. */
    MPI_Request request, sent;
    MPIX_Irecv_enqueue(&token, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, comm, &request);
    MPIX_Isend_enqueue(&rank, 1, MPI_INT, next, 6, comm, &sent);
    MPIX_Wait_enqueue(&request, MPI_STATUS_IGNORE), MPIX_Wait_enqueue(&sent, MPI_STATUS_IGNORE);
    MPIX_Allreduce_enqueue(MPI_IN_PLACE, &token, 1, MPI_INT, MPI_MAX, comm);
    CUDA(cuStreamSynchronize, stream);
    CHECK(token == size - 1);

    MPI_Win window;
    rankwire_window for_kernels;
    MPI_Win_create(in, sizeof mirror, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    MPIX_Win_for_kernels(window, &for_kernels);
    CHECK(for_kernels.rank == rank && for_kernels.size == size);
    MPI_Win_free(&window);

    MPI_Comm_free(&comm), MPIX_Stream_free(&handle), MPI_Info_free(&info);
    if (!rank) printf("test result: ok. 1 passed; 0 failed; 0 ignored\n");
    return MPI_Finalize();
}

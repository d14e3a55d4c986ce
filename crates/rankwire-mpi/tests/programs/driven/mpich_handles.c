/* Is built with MPICH's header, and uses what its ABI's translation treats apart. */
#include "../check.h"

/* There are more requests than the cache of handles has places. */
static void many_requests_keep_their_statuses(void) {
    enum { COUNT = 5001 };
    static MPI_Request requests[2 * COUNT];
    static MPI_Status statuses[2 * COUNT];
    static int in[COUNT], out[COUNT];
    int next = (rank + 1) % size, previous = (rank + size - 1) % size, count;
    for (int i = 0; i < COUNT; i++) {
        int is_skipped = i % 100 == 7;
        out[i] = i, statuses[i].MPI_ERROR = -1;
        MPI_Irecv(in + i, 1, MPI_INT, is_skipped ? MPI_PROC_NULL : previous, i, WORLD, requests + i);
        requests[COUNT + i] = MPI_REQUEST_NULL;
        if (!is_skipped) MPI_Isend(out + i, i % 2, MPI_INT, next, i, WORLD, requests + COUNT + i);
    }
    MPI_Waitall(2 * COUNT, requests, statuses);
    for (int i = 0; i < COUNT; i++) {
        MPI_Get_count(statuses + i, MPI_INT, &count);
        CHECK(requests[i] == MPI_REQUEST_NULL && requests[COUNT + i] == MPI_REQUEST_NULL);
        CHECK(statuses[i].MPI_ERROR == MPI_SUCCESS);
        if (i % 100 == 7) CHECK(statuses[i].MPI_SOURCE == MPI_PROC_NULL && statuses[i].MPI_TAG == MPI_ANY_TAG);
        else CHECK(statuses[i].MPI_SOURCE == previous && statuses[i].MPI_TAG == i && count == i % 2 && in[i] == i * count);
    }
}

static void check_bounds(int first, int count, MPI_Aint wanted_lb, MPI_Aint wanted_extent) {
    int lengths[] = {1, 1, 1}, data[] = {1, 2, 3, 4, 5, 6, 7, 8}, packed[2];
    MPI_Aint offsets[] = {-4, 4, 12}, lb, extent;
    MPI_Datatype types[] = {MPI_LB, MPI_INT, MPI_UB}, made;
    MPI_Type_create_struct(count, lengths + first, offsets + first, types + first, &made);
    MPI_Type_commit(&made);
    MPI_Type_get_extent(made, &lb, &extent);
    CHECK(lb == wanted_lb && extent == wanted_extent);
    MPI_Sendrecv(data, 2, made, 0, 0, packed, 2, MPI_INT, 0, 0, MPI_COMM_SELF, MPI_STATUS_IGNORE);
    CHECK(packed[0] == data[1] && packed[1] == data[1 + extent / sizeof(int)]);
    MPI_Type_free(&made);
}

int main(void) {
    start(MPI_THREAD_SINGLE);
    many_requests_keep_their_statuses();
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    CHECK(class_of(MPI_Irecv(&request, 1, MPI_INT, 0, 0, WORLD, NULL)) == MPI_ERR_ARG);
    CHECK(class_of(MPI_Isend(&request, 1, MPI_INT, size, 0, WORLD, &request)) == MPI_ERR_RANK);
    CHECK(request == MPI_REQUEST_NULL);
    check_bounds(0, 3, -4, 16), check_bounds(0, 2, -4, 12), check_bounds(1, 2, 4, 8);
    return MPI_Finalize();
}

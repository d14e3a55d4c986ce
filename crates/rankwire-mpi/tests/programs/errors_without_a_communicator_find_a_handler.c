/* Ranks: 1 */
#include "check.h"

static MPI_Comm told;

static void note(MPI_Comm *comm, int *code, ...) {
    told = *comm;
}

static int fail_query(void *state, MPI_Status *status) {
    return MPI_ERR_OTHER;
}

int main(void) {
    start(MPI_THREAD_SINGLE);
    MPI_Errhandler handler;
    MPI_Datatype type;
    int len;
    MPI_Comm_create_errhandler(note, &handler);

    /* Programs from before MPI 4 set only this one. */
    MPI_Comm_set_errhandler(WORLD, handler);
    CHECK(class_of(MPI_Type_contiguous(-1, MPI_INT, &type)) == MPI_ERR_COUNT && told == WORLD);
    CHECK(class_of(MPI_Group_size(MPI_GROUP_NULL, &len)) == MPI_ERR_GROUP);
    CHECK(class_of(MPI_Comm_size(MPI_COMM_NULL, &len)) == MPI_ERR_COMM);
    MPI_Request request;
    MPI_Grequest_start(fail_query, NULL, NULL, NULL, &request);
    MPI_Grequest_complete(request);
    CHECK(class_of(MPI_Wait(&request, MPI_STATUS_IGNORE)) == MPI_ERR_OTHER);

    MPI_Comm_set_errhandler(MPI_COMM_SELF, handler);
    CHECK(class_of(MPI_Type_size(MPI_DATATYPE_NULL, &len)) == MPI_ERR_TYPE);
    CHECK(told == MPI_COMM_SELF);
    return MPI_Finalize();
}

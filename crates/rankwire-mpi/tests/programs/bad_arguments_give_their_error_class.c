#include "check.h"

int main(void) {
    start(MPI_THREAD_MULTIPLE);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
    int data[2] = {0}, len;
    CHECK(class_of(MPI_Send(data, 1, MPI_INT, size, 0, WORLD)) == MPI_ERR_RANK);
    CHECK(class_of(MPI_Send(data, 1, MPI_INT, 0, -5, WORLD)) == MPI_ERR_TAG);
    CHECK(class_of(MPI_Send(data, -1, MPI_INT, 0, 0, WORLD)) == MPI_ERR_COUNT);
    CHECK(class_of(MPI_Send(NULL, 1, MPI_INT, 0, 0, WORLD)) == MPI_ERR_BUFFER);
    CHECK(class_of(MPI_Send(data, 1, MPI_INT, 0, 0, MPI_COMM_NULL)) == MPI_ERR_COMM);
    CHECK(class_of(MPI_Bcast(data, 1, MPI_INT, -1, WORLD)) == MPI_ERR_ROOT);
    CHECK(class_of(MPI_Allreduce(data, data + 1, 1, MPI_FLOAT, MPI_BAND, WORLD)) == MPI_ERR_OP);
    CHECK(class_of(MPI_Comm_rank(WORLD, NULL)) == MPI_ERR_ARG);

    CHECK(class_of(MPI_Send(data, 1, MPI_DATATYPE_NULL, MPI_PROC_NULL, 0, WORLD)) == MPI_ERR_TYPE);
    CHECK(MPI_Send(NULL, 0, MPI_DATATYPE_NULL, MPI_PROC_NULL, 0, WORLD) == MPI_SUCCESS);

    MPI_Datatype type, freed;
    MPI_Type_contiguous(2, MPI_INT, &type);
    CHECK(class_of(MPI_Send(data, 1, type, 0, 0, WORLD)) == MPI_ERR_TYPE);
    freed = type;
    MPI_Type_free(&type);
    MPI_Type_contiguous(2, MPI_INT, &type);
    CHECK(class_of(MPI_Type_size(freed, &len)) == MPI_ERR_TYPE);
    CHECK(class_of(MPI_Barrier((MPI_Comm)type)) == MPI_ERR_COMM);

    MPI_Request request, stale;
    MPI_Status status;
    MPI_Irecv(&len, 1, MPI_INT, previous, 0, WORLD, &request);
    stale = request;
    MPI_Send(data, 2, MPI_INT, next, 0, WORLD);
    CHECK(MPI_Request_fromint(MPI_Request_toint(request)) == request);
    CHECK(class_of(MPI_Waitall(1, &request, &status)) == MPI_ERR_IN_STATUS);
    CHECK(class_of(status.MPI_ERROR) == MPI_ERR_TRUNCATE);
    CHECK(class_of(MPI_Wait(&stale, &status)) == MPI_ERR_REQUEST);

    char text[MPI_MAX_ERROR_STRING];
    int code = MPI_Close_port("none");
    MPI_Error_string(code, text, &len);
    CHECK(class_of(code) == MPI_ERR_PORT && strstr(text, "MPI_Close_port"));
    CHECK(MPI_T_cvar_get_num(&len) != MPI_SUCCESS && len == 0);
    return MPI_Finalize();
}

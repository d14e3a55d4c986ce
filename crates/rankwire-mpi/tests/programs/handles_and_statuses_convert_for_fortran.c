#include "check.h"

#define RETURNS(kind, handle) CHECK(MPI_##kind##_f2c(MPI_##kind##_c2f(handle)) == (handle))

static void combine(void *in, void *inout, int *len, MPI_Datatype *type) {}
static void ignore(MPI_Comm *comm, int *code, ...) {}

int main(void) {
    start(MPI_THREAD_SINGLE);
    MPI_Comm comm;
    MPI_Datatype type;
    MPI_Errhandler handler;
    MPI_Group group;
    MPI_Info info;
    MPI_Message message;
    MPI_Op op;
    MPI_Request request;
    int sent[3] = {0}, got[3], count;
    MPI_Comm_dup(WORLD, &comm);
    MPI_Type_contiguous(2, MPI_INT, &type);
    MPI_Comm_create_errhandler(ignore, &handler);
    MPI_Comm_group(comm, &group);
    MPI_Info_create(&info);
    MPI_Op_create(combine, 1, &op);
    MPI_Isend(sent, 3, MPI_INT, next, 7, comm, &request);
    MPI_Mprobe(previous, 7, comm, &message, MPI_STATUS_IGNORE);

    RETURNS(Comm, comm), RETURNS(Comm, WORLD), RETURNS(Comm, MPI_COMM_NULL);
    RETURNS(Type, type), RETURNS(Type, MPI_DOUBLE);
    RETURNS(Errhandler, handler), RETURNS(Errhandler, MPI_ERRORS_RETURN);
    RETURNS(Group, group), RETURNS(Group, MPI_GROUP_EMPTY);
    RETURNS(Info, info), RETURNS(Info, MPI_INFO_NULL);
    RETURNS(Message, message), RETURNS(Message, MPI_MESSAGE_NO_PROC);
    RETURNS(Op, op), RETURNS(Op, MPI_SUM);
    RETURNS(Request, request), RETURNS(Request, MPI_REQUEST_NULL);
    RETURNS(File, MPI_FILE_NULL), RETURNS(Session, MPI_SESSION_NULL), RETURNS(Win, MPI_WIN_NULL);

    MPI_Status status, back;
    MPI_F08_status modern, modern_again;
    MPI_Fint array[MPI_F_STATUS_SIZE], array_again[MPI_F_STATUS_SIZE];
    MPI_Mrecv(got, 3, MPI_INT, &message, &status);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_Status_c2f(&status, array);
    CHECK(array != MPI_F_STATUS_IGNORE && array[MPI_F_SOURCE] == previous && array[MPI_F_TAG] == 7);
    MPI_Status_f2f08(array, &modern);
    MPI_Status_f082c(&modern, &back);
    MPI_Status_c2f08(&back, &modern_again);
    MPI_Status_f082f(&modern_again, array_again);
    memset(&back, 0, sizeof back);
    MPI_Status_f2c(array_again, &back);
    MPI_Get_count(&back, MPI_INT, &count);
    CHECK(count == 3 && back.MPI_SOURCE == previous && back.MPI_TAG == 7);
    return MPI_Finalize();
}

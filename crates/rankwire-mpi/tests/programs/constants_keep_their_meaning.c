/* Passes and gets back what has other values in MPICH's ABI, for which this is built too. */
#include "check.h"

static MPI_Comm told_comm;
static int told_code, deleted;

static void remember(MPI_Comm *comm, int *code, ...) { told_comm = *comm, told_code = *code; }

static int count_deletion(MPI_Comm comm, int key, void *value, void *state) {
    deleted += MPI_Comm_size(comm, &key) == MPI_SUCCESS && key == size && value == &rank;
    return MPI_SUCCESS;
}

static void add(void *in, void *inout, int *count, MPI_Datatype *datatype) {
    CHECK(*datatype == MPI_INT && *count == 1);
    *(int *)inout += *(int *)in;
}

static void statuses(void) {
    enum { MANY = 300 };
    MPI_Request requests[2 * MANY];
    MPI_Status status = {0}, all[2 * MANY];
    int got[MANY], count;
    MPI_Count large;
    status.MPI_ERROR = 12345;
    MPI_Recv(got, 1, MPI_INT, MPI_PROC_NULL, 0, WORLD, &status);
    CHECK(status.MPI_SOURCE == MPI_PROC_NULL && status.MPI_TAG == MPI_ANY_TAG && status.MPI_ERROR == 12345);
    MPI_Status_set_elements_x(&status, MPI_INT, 3000000000);
    MPI_Status_set_cancelled(&status, 1);
    MPI_Get_elements_x(&status, MPI_INT, &large);
    MPI_Test_cancelled(&status, &count);
    CHECK(large == 3000000000 && count == 1 && status.MPI_ERROR == 12345);
    for (int i = 0; i < MANY; i++) MPI_Irecv(got + i, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG,
                                             WORLD, requests + i);
    for (int i = 0; i < MANY; i++) MPI_Isend(&rank, 1, MPI_INT, next, i, WORLD, requests + MANY + i);
    MPI_Waitall(2 * MANY, requests, all);
    for (int i = 0; i < MANY; i++) {
        CHECK(got[i] == previous && all[i].MPI_SOURCE == previous && all[i].MPI_TAG == i);
        CHECK(requests[i] == MPI_REQUEST_NULL && requests[MANY + i] == MPI_REQUEST_NULL);
    }
}

static void errors_and_attributes(void) {
    MPI_Comm comm, copy;
    MPI_Errhandler handler;
    int key, added, found, *value;
    MPI_Comm_dup(WORLD, &comm);
    MPI_Comm_create_errhandler(remember, &handler);
    MPI_Comm_set_errhandler(comm, handler);
    CHECK(class_of(MPI_Bcast(&key, 1, MPI_INT, size, comm)) == MPI_ERR_ROOT && told_comm == comm);
    CHECK(class_of(MPI_Send(&key, 1, MPI_INT, 0, -2, comm)) == MPI_ERR_TAG);
    MPI_Comm_call_errhandler(comm, MPI_ERR_TRUNCATE);
    CHECK(told_code == MPI_ERR_TRUNCATE);
    MPI_Add_error_class(&added);
    MPI_Comm_get_attr(WORLD, MPI_LASTUSEDCODE, &value, &found);
    CHECK(added > MPI_ERR_LASTCODE && class_of(added) == added && found && *value == added);
    MPI_Comm_get_attr(WORLD, MPI_IO, &value, &found);
    CHECK(found && *value == MPI_ANY_SOURCE);
    MPI_Comm_create_keyval(MPI_COMM_DUP_FN, count_deletion, &key, NULL);
    MPI_Comm_set_attr(comm, key, &rank);
    MPI_Comm_dup(comm, &copy);
    MPI_Comm_compare(comm, copy, &found);
    MPI_Comm_free(&copy), MPI_Comm_free(&comm), MPI_Comm_free_keyval(&key);
    CHECK(found == MPI_CONGRUENT && deleted == 2 && comm == MPI_COMM_NULL && key == MPI_KEYVAL_INVALID);
}

static void datatypes(void) {
    MPI_Datatype array, inner, real, again;
    int integers[8], unused, combiner, bytes;
    MPI_Type_create_darray(1, 0, 1, (int[]){8}, (int[]){MPI_DISTRIBUTE_BLOCK},
                           (int[]){MPI_DISTRIBUTE_DFLT_DARG},
                           (int[]){1}, MPI_ORDER_FORTRAN, MPI_DOUBLE_INT, &array);
    MPI_Type_get_envelope(array, &unused, &unused, &unused, &combiner);
    MPI_Type_get_contents(array, 8, 0, 1, integers, NULL, &inner);
    CHECK(combiner == MPI_COMBINER_DARRAY && inner == MPI_DOUBLE_INT && integers[4] == MPI_DISTRIBUTE_BLOCK);
    CHECK(integers[5] == MPI_DISTRIBUTE_DFLT_DARG && integers[7] == MPI_ORDER_FORTRAN);
    /* Of 20 elements in blocks of 19 the first rank has 19, unless 19 means the default of 1. */
    MPI_Type_create_darray(2, 0, 1, (int[]){20}, (int[]){MPI_DISTRIBUTE_CYCLIC}, (int[]){19},
                           (int[]){2},
                           MPI_ORDER_C, MPI_BYTE, &array);
    MPI_Type_size(array, &bytes);
    MPI_Type_get_contents(array, 8, 0, 1, integers, NULL, &inner);
    CHECK(bytes == (MPI_DISTRIBUTE_DFLT_DARG == 19 ? 10 : 19) && integers[5] == 19);
    MPI_Type_create_f90_real(7, MPI_UNDEFINED, &real), MPI_Type_create_f90_real(7, MPI_UNDEFINED,
                                                                                &again);
    MPI_Type_get_envelope(real, &unused, &unused, &unused, &combiner);
    MPI_Type_size(real, &bytes);
    double sum = 0.5;
    MPI_Allreduce(MPI_IN_PLACE, &sum, 1, real, MPI_SUM, WORLD);
    CHECK(real == again && combiner == MPI_COMBINER_F90_REAL && bytes == 8 && sum == size * 0.5);
}

int main(void) {
    char version[MPI_MAX_LIBRARY_VERSION_STRING];
    int sum = 1;
    MPI_Op op;
    start(MPI_THREAD_FUNNELED);
    statuses(), errors_and_attributes(), datatypes();
    /* More operations than there are trampolines, which one function needs only one of. */
    for (int i = 0; i < 600; i++) MPI_Op_create(add, 1, &op);
    MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, op, WORLD);
    CHECK(sum == size);
    MPI_Get_library_version(version, &sum);
    puts(version);
    return MPI_Finalize();
}

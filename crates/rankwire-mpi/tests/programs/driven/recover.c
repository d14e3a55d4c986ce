/* Rank 1 of four dies, and the others go on. */
#include <mpi-ext.h>
#include <signal.h>

#include "../check.h"

static char large[1 << 20];

int main(void) {
    start(MPI_THREAD_SINGLE);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    int *is_tolerant, flag, number;
    MPI_Comm_get_attr(WORLD, MPIX_FT, &is_tolerant, &flag);
    CHECK(flag && *is_tolerant);

    MPI_Comm half, inter, shrunk;
    MPI_Comm_split(WORLD, rank % 2, 0, &half);
    MPI_Intercomm_create(half, 0, WORLD, 1 - rank % 2, 0, &inter);
    flag = 1;
    CHECK(MPIX_Comm_agree(WORLD, &flag) == MPI_SUCCESS);
    /* These receives from any source outlast the death. The second has gaps. */
    MPI_Request pending[2];
    MPI_Status statuses[2];
    MPI_Datatype gapped;
    int heard[4] = {0}, said[2] = {7, 8};
    MPI_Type_vector(2, 1, 2, MPI_INT, &gapped);
    MPI_Type_commit(&gapped);
    MPI_Irecv(heard, 1, MPI_INT, MPI_ANY_SOURCE, 6, WORLD, &pending[0]);
    /* Nobody is still in that call once all have sent this. */
    if (rank != 1) MPI_Send(NULL, 0, MPI_INT, 1, 9, WORLD);
    if (rank == 1) {
        for (int at = 0; at < 3; at++) MPI_Recv(NULL, 0, MPI_INT, MPI_ANY_SOURCE, 9, WORLD, MPI_STATUS_IGNORE);
        raise(SIGKILL);
    }

    CHECK(class_of(MPI_Wait(&pending[0], MPI_STATUS_IGNORE)) == MPIX_ERR_PROC_FAILED_PENDING);
    CHECK(MPI_Irecv(heard + 1, 1, gapped, MPI_ANY_SOURCE, 6, WORLD, &pending[1]) == MPI_SUCCESS);
    MPI_Type_free(&gapped);
    number = MPI_Test(&pending[1], &flag, MPI_STATUS_IGNORE);
    CHECK(class_of(number) == MPIX_ERR_PROC_FAILED_PENDING && !flag);
    CHECK(class_of(MPI_Testall(2, pending, &flag, statuses)) == MPIX_ERR_PROC_FAILED_PENDING && !flag);
    CHECK(class_of(MPI_Waitany(2, pending, &number, statuses)) == MPIX_ERR_PROC_FAILED_PENDING);
    CHECK(number == 0 && class_of(MPI_Waitall(2, pending, statuses)) == MPI_ERR_IN_STATUS);
    CHECK(class_of(statuses[1].MPI_ERROR) == MPIX_ERR_PROC_FAILED_PENDING);
    CHECK(class_of(MPI_Recv(NULL, 0, MPI_INT, MPI_ANY_SOURCE, 6, WORLD, statuses)) == MPIX_ERR_PROC_FAILED);
    CHECK(class_of(MPI_Send(large, sizeof large, MPI_CHAR, 1, 0, WORLD)) == MPIX_ERR_PROC_FAILED);
    CHECK(class_of(MPI_Barrier(WORLD)) == MPIX_ERR_PROC_FAILED);
    CHECK(class_of(MPI_Probe(MPI_ANY_SOURCE, 5, WORLD, MPI_STATUS_IGNORE)) == MPIX_ERR_PROC_FAILED);
    CHECK(rank == 3 || MPI_Barrier(half) == MPI_SUCCESS);
    flag = ~(1 << rank);
    CHECK(class_of(MPIX_Comm_agree(WORLD, &flag)) == MPIX_ERR_PROC_FAILED && flag == ~13);

    MPI_Group failed, all;
    int first = 0;
    MPIX_Comm_get_failed(WORLD, &failed);
    MPI_Comm_group(WORLD, &all);
    MPI_Group_translate_ranks(failed, 1, &first, all, &number);
    CHECK(number == 1);
    MPIX_Comm_failure_get_acked(WORLD, &failed);
    CHECK(failed == MPI_GROUP_EMPTY);
    MPIX_Comm_ack_failed(WORLD, size, &number);
    CHECK(number == 1);
    CHECK(MPI_Test(&pending[0], &flag, MPI_STATUS_IGNORE) == MPI_SUCCESS && !flag);
    MPI_Send(said, 1, MPI_INT, rank, 6, WORLD);
    MPI_Send(said, 2, MPI_INT, rank, 6, WORLD);
    CHECK(MPI_Waitall(2, pending, statuses) == MPI_SUCCESS && statuses[1].MPI_SOURCE == rank);
    CHECK(heard[0] == 7 && heard[1] == 7 && heard[2] == 0 && heard[3] == 8);
    MPI_Request request;
    MPIX_Comm_iagree(WORLD, &flag, &request);
    CHECK(MPI_Wait(&request, MPI_STATUS_IGNORE) == MPI_SUCCESS);

    if (rank == 3) MPIX_Comm_revoke(WORLD);
    number = MPI_Recv(NULL, 0, MPI_INT, MPI_ANY_SOURCE, 0, WORLD, MPI_STATUS_IGNORE);
    MPIX_Comm_is_revoked(WORLD, &flag);
    CHECK(class_of(number) == MPIX_ERR_REVOKED && flag);

    MPIX_Comm_shrink(WORLD, &shrunk);
    for (int round = 0; round < 40; round++) {
        CHECK(MPI_Allreduce(&rank, &number, 1, MPI_INT, MPI_SUM, shrunk) == MPI_SUCCESS);
        CHECK(number == 5);
    }
    flag = ~(1 << rank);
    MPIX_Comm_agree(inter, &flag);
    CHECK(flag == (rank == 3 ? ~5 : ~8));
    MPIX_Comm_ishrink(inter, &shrunk, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_Allreduce(&rank, &number, 1, MPI_INT, MPI_SUM, shrunk);
    CHECK(number == (rank == 3 ? 2 : 3));

    CHECK(MPI_Finalize() == MPI_SUCCESS);
    puts("recovered");
    return 0;
}

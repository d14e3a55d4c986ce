#include "check.h"

/* Appends digits, which shows the order of the operands. */
static void append(void *in, void *inout, int *len, MPI_Datatype *type) {
    CHECK(*len == 1 && *type == MPI_2INT);
    int *left = in, *right = inout;
    right[0] += left[0] * right[1];
    right[1] *= left[1];
}

int main(void) {
    start(MPI_THREAD_SINGLE);
    CHECK(size == 3);
    int sum = rank + 1, all[6] = {0};
    MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, WORLD);
    CHECK(sum == 6);

    struct { long double value; int rank; } own[2] = {{rank, rank}, {-1, rank}}, best[2];
    MPI_Allreduce(own, best, 2, MPI_LONG_DOUBLE_INT, MPI_MAXLOC, WORLD);
    CHECK(best[0].value == 2 && best[0].rank == 2 && best[1].value == -1 && best[1].rank == 0);

    MPI_Op op;
    int digit[2] = {rank + 1, 10}, number[2];
    MPI_Op_create(append, 0, &op);
    MPI_Scan(digit, number, 1, MPI_2INT, op, WORLD);
    CHECK(number[0] == (rank == 0 ? 1 : rank == 1 ? 12 : 123));

    MPI_Request request;
    MPI_Datatype spaced;
    MPI_Type_create_resized(MPI_INT, 0, 8, &spaced);
    MPI_Type_commit(&spaced);
    MPI_Iallgatherv(digit, 1, MPI_INT, all, (int[]){1, 1, 1}, (int[]){2, 1, 0}, spaced, WORLD, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(!memcmp(all, (int[]){3, 0, 2, 0, 1, 0}, sizeof all));

    MPI_Comm ring;
    int from, to, value = rank;
    MPI_Cart_create(WORLD, 1, &size, (int[]){1}, 0, &ring);
    MPI_Cart_shift(ring, 0, 1, &from, &to);
    MPI_Bcast(&value, 1, MPI_INT, 2, ring);
    CHECK(from == previous && to == next && value == 2);
    MPI_Comm_free(&ring);
    return MPI_Finalize();
}

#include "check.h"

int main(void) {
    start(MPI_THREAD_SINGLE);
    int got = -1, count, flag, index;
    MPI_Status status;
    MPI_Request pair[2];

    int (*sends[])(const void *, int, MPI_Datatype, int, int, MPI_Comm) = {
        MPI_Send, MPI_Ssend, MPI_Bsend, PMPI_Send};
    MPI_Buffer_attach(MPI_BUFFER_AUTOMATIC, 0);
    for (int mode = 0; mode < 4; mode++) {
        MPI_Irecv_c(&got, 1, MPI_INT, MPI_ANY_SOURCE, mode, WORLD, pair);
        sends[mode](&rank, 1, MPI_INT, next, mode, WORLD);
        MPI_Wait(pair, &status);
        MPI_Get_count(&status, MPI_INT, &count);
        CHECK(got == previous && status.MPI_SOURCE == previous && status.MPI_TAG == mode);
        CHECK(count == 1 && pair[0] == MPI_REQUEST_NULL);
    }

    int round;
    MPI_Recv_init(&got, 1, MPI_INT, previous, 5, WORLD, &pair[0]);
    MPI_Send_init(&round, 1, MPI_INT, next, 5, WORLD, &pair[1]);
    for (round = 0; round < 3; round++) {
        MPI_Startall(2, pair);
        MPI_Status both[2];
        MPI_Waitall(2, pair, both);
        CHECK(got == round && both[0].MPI_SOURCE == previous && both[1].MPI_SOURCE == next);
    }
    MPI_Waitany(2, pair, &index, &status);
    CHECK(index == MPI_UNDEFINED);

    MPI_Message message;
    MPI_Start(&pair[1]);
    MPI_Mprobe(previous, 5, WORLD, &message, &status);
    MPI_Mrecv(&got, 1, MPI_INT, &message, &status);
    MPI_Wait(&pair[1], &status);
    CHECK(got == 3 && message == MPI_MESSAGE_NULL);

    MPI_Start(&pair[0]);
    MPI_Cancel(&pair[0]);
    MPI_Wait(&pair[0], &status);
    MPI_Test_cancelled(&status, &flag);
    CHECK(flag);

    MPI_Datatype column;
    int matrix[6] = {rank, 10, rank + 1, 11, rank + 2, 12};
    MPI_Type_vector(3, 1, 2, MPI_INT, &column);
    MPI_Type_commit(&column);
    MPI_Sendrecv_replace(matrix, 1, column, next, 6, previous, 6, WORLD, &status);
    CHECK(!memcmp(matrix, (int[]){previous, 10, previous + 1, 11, previous + 2, 12}, 24));
    MPI_Get_elements(&status, column, &count);
    CHECK(count == 3);

    unsigned char portable[20];
    long negative = -2;
    long double real = -1.5L;
    MPI_Aint position = 0;
    MPI_Pack_external("external32", &negative, 1, MPI_LONG, portable, 20, &position);
    MPI_Pack_external("external32", &real, 1, MPI_LONG_DOUBLE, portable, 20, &position);
    CHECK(!memcmp(portable, (unsigned char[20]){255, 255, 255, 254, 0xbf, 255, 0x80}, 20));
    real = negative = position = 0;
    MPI_Unpack_external("external32", portable, 20, &position, &negative, 1, MPI_LONG);
    MPI_Unpack_external("external32", portable, 20, &position, &real, 1, MPI_LONG_DOUBLE);
    CHECK(negative == -2 && real == -1.5L && position == 20);
    return MPI_Finalize();
}

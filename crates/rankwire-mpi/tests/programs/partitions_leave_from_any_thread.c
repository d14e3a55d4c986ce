/* Ranks: 1 3 */
#include <pthread.h>

#include "check.h"

enum { THREADS = 4, EACH = 3, COUNT = 6000, TOTAL = THREADS * EACH * COUNT, PARTS = 5, DEPTH = 40 };
static int out[TOTAL], in[TOTAL], turn;
static MPI_Request requests[2];

static void *produce(void *argument) {
    int first = (int)(size_t)argument * EACH, list[] = {first + 2, first + 1};
    for (int i = first * COUNT; i < (first + EACH) * COUNT; i++) out[i] = i + rank + turn;
    MPI_Pready(first, requests[1]);
    if (turn % 2) MPI_Pready_list(2, list, requests[1]);
    else MPI_Pready_range(first + 1, first + 2, requests[1]);
    return NULL;
}

static void threads(void) {
    MPI_Request wildcard;
    MPI_Status statuses[2];
    int flag, count;
    MPI_Irecv(&count, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &wildcard);
    MPI_Precv_init(in, PARTS, TOTAL / PARTS, MPI_INT, previous, 4, WORLD, MPI_INFO_NULL, requests);
    MPI_Psend_init(out, THREADS * EACH, COUNT, MPI_INT, next, 4, WORLD, MPI_INFO_NULL, requests + 1);
    for (turn = 0; turn < 4; turn++) {
        pthread_t all[THREADS];
        MPI_Startall(2, requests);
        for (size_t i = 0; i < THREADS; i++) pthread_create(all + i, NULL, produce, (void *)i);
        for (int part = 0; part < PARTS && turn < 2; part++) {
            do MPI_Parrived(requests[0], part, &flag); while (!flag);
            for (int i = part * TOTAL / PARTS; i < (part + 1) * TOTAL / PARTS; i++) CHECK(in[i] == i + previous + turn);
        }
        MPI_Waitall(2, requests, statuses);
        for (int i = 0; i < THREADS; i++) pthread_join(all[i], NULL);
        for (int i = 0; i < TOTAL; i++) CHECK(in[i] == i + previous + turn);
        MPI_Get_count(statuses, MPI_INT, &count);
        CHECK(count == TOTAL && statuses[0].MPI_SOURCE == previous && statuses[0].MPI_TAG == 4);
    }
    MPI_Cancel(&wildcard), MPI_Wait(&wildcard, statuses), MPI_Test_cancelled(statuses, &flag);
    CHECK(flag);
}

/* The requests are inactive. */
static void mistakes(void) {
    int flag = 0;
    MPI_Request other;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
    CHECK(!MPI_Parrived(requests[0], 0, &flag) && flag);
    CHECK(class_of(MPI_Pready(0, requests[1])) == MPI_ERR_ARG);
    CHECK(class_of(MPI_Pready(0, requests[0])) == MPI_ERR_REQUEST);
    CHECK(class_of(MPI_Pready(0, MPI_REQUEST_NULL)) == MPI_ERR_REQUEST);
    CHECK(class_of(MPI_Parrived(requests[1], 0, &flag)) == MPI_ERR_REQUEST);
    CHECK(class_of(MPI_Parrived(requests[0], PARTS, &flag)) == MPI_ERR_ARG);
    CHECK(class_of(MPI_Precv_init(in, 1, 1, MPI_INT, MPI_ANY_SOURCE, 0, WORLD, MPI_INFO_NULL, &other)) == MPI_ERR_RANK);
    CHECK(class_of(MPI_Precv_init(in, 1, 1, MPI_INT, 0, MPI_ANY_TAG, WORLD, MPI_INFO_NULL, &other)) == MPI_ERR_TAG);
    CHECK(class_of(MPI_Psend_init(in, -1, 1, MPI_INT, 0, 0, WORLD, MPI_INFO_NULL, &other)) == MPI_ERR_ARG);
    MPI_Request_free(requests), MPI_Request_free(requests + 1);

    CHECK(!MPI_Psend_init(out, 2, 1, MPI_INT, MPI_PROC_NULL, 0, WORLD, MPI_INFO_NULL, &other));
    CHECK(!MPI_Start(&other) && class_of(MPI_Pready_range(1, 2, other)) == MPI_ERR_ARG);
    CHECK(!MPI_Pready_range(0, 1, other) && !MPI_Wait(&other, MPI_STATUS_IGNORE));
    MPI_Request_free(&other);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
}

/* Every other int, in a type that is deeper than a layout may be. */
static void without_a_layout(void) {
    MPI_Datatype deep = MPI_INT;
    MPI_Aint extent = 2 * (DEPTH + 1);
    int flag;
    for (int level = 0; level < DEPTH; level++)
        MPI_Type_create_struct(2, (int[]){1, 1}, (MPI_Aint[]){0, 8}, (MPI_Datatype[]){MPI_INT, deep}, &deep);
    MPI_Type_create_resized(deep, 0, extent * sizeof(int), &deep), MPI_Type_commit(&deep);
    for (int i = 0; i < 2 * extent; i++) out[i] = i + rank, in[i] = -1;
    MPI_Precv_init(in, 2, 1, deep, previous, 4, WORLD, MPI_INFO_NULL, requests);
    MPI_Psend_init(out, 2, 1, deep, next, 4, WORLD, MPI_INFO_NULL, requests + 1);
    MPI_Startall(2, requests), MPI_Pready_range(0, 1, requests[1]);
    do MPI_Parrived(requests[0], 1, &flag); while (!flag);
    CHECK(in[extent + 2] == extent + 2 + previous);
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    for (int i = 0; i < 2 * extent; i++) CHECK(in[i] == (i % 2 ? -1 : i + previous));
    MPI_Request_free(requests), MPI_Request_free(requests + 1);

    MPI_Comm ring;
    MPI_Cart_create(WORLD, 1, &size, (int[]){1}, 0, &ring);
    MPI_Neighbor_allgather_init(out, 1, deep, in, 1, deep, ring, MPI_INFO_NULL, requests);
    for (int i = 0; i < extent; i++) out[i] = 5 * i + rank;
    MPI_Start(requests), MPI_Wait(requests, MPI_STATUS_IGNORE), MPI_Request_free(requests);
    for (int i = 0; i < 2 * extent; i++) CHECK(in[i] == (i % 2 ? -1 : 5 * (i % extent) + (i < extent ? previous : next)));
}

int main(void) {
    start(MPI_THREAD_MULTIPLE);
    threads(), mistakes(), without_a_layout();
    return MPI_Finalize();
}

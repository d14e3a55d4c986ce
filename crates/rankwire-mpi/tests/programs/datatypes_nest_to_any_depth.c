/* Ranks: 2 */
#include <pthread.h>

#include "check.h"

enum { DEPTH = 30000, STACK = 512 << 10 };

static int spread[2 * DEPTH], packed[DEPTH];

/* The even places of an array, each added by wrapping all those before it. */
static MPI_Datatype grown(void) {
    MPI_Datatype type, wrapped;
    MPI_Type_dup(MPI_INT, &type);
    for (int i = 1; i < DEPTH; i++) {
        MPI_Aint places[] = {0, 2 * i * sizeof(int)};
        MPI_Type_create_struct(2, (int[]){1, 1}, places, (MPI_Datatype[]){type, MPI_INT}, &wrapped);
        MPI_Type_free(&type);
        type = wrapped;
    }
    return type;
}

/* The same places, inside a subarray of many axes of length 1. */
static MPI_Datatype many_axes(void) {
    static int ones[DEPTH], zeros[DEPTH];
    MPI_Datatype column, type;
    for (int i = 0; i < DEPTH; i++) ones[i] = 1;
    MPI_Type_vector(DEPTH, 1, 2, MPI_INT, &column);
    MPI_Type_create_subarray(DEPTH, ones, ones, zeros, MPI_ORDER_C, column, &type);
    MPI_Type_free(&column);
    return type;
}

static void fill(int factor) {
    for (int i = 0; i < 2 * DEPTH; i++) spread[i] = i % 2 ? -1 : factor * i;
}

static void expect(int factor) {
    for (int i = 0; i < 2 * DEPTH; i++) CHECK(spread[i] == (i % 2 ? -1 : factor * i));
}

static void use(MPI_Datatype type) {
    MPI_Status status;
    MPI_Aint position = 0, bytes;
    int elements;
    MPI_Type_commit(&type);

    fill(1);
    MPI_Sendrecv(spread, 1, type, next, 0, packed, DEPTH, MPI_INT, previous, 0, WORLD, &status);
    fill(0);
    MPI_Sendrecv(packed, DEPTH, MPI_INT, next, 0, spread, 1, type, previous, 0, WORLD, &status);
    expect(1);
    MPI_Allreduce(MPI_IN_PLACE, spread, 1, type, MPI_SUM, WORLD);
    expect(size);

    MPI_Status_set_elements(&status, type, 3);
    MPI_Get_elements(&status, type, &elements);
    CHECK(elements == 3);

    MPI_Pack_external_size("external32", 1, type, &bytes);
    CHECK(bytes == sizeof packed);
    MPI_Pack_external("external32", spread, 1, type, packed, bytes, &position);
    fill(0);
    position = 0;
    MPI_Unpack_external("external32", packed, bytes, &position, spread, 1, type);
    expect(size);
    MPI_Type_free(&type);
}

static int levels_of(MPI_Datatype type) {
    for (int levels = 1;; levels++) {
        int integers[3], lens[3], combiner;
        MPI_Aint places[2];
        MPI_Datatype inner[2];
        MPI_Type_get_envelope(type, lens, lens + 1, lens + 2, &combiner);
        MPI_Type_get_contents(type, 3, 2, 2, integers, places, inner);
        MPI_Type_free(&type);
        if (combiner == MPI_COMBINER_DUP) return levels;
        type = inner[0];
    }
}

static void *work(void *unused) {
    use(grown());
    use(many_axes());
    CHECK(levels_of(grown()) == DEPTH);
    return NULL;
}

int main(void) {
    start(MPI_THREAD_SERIALIZED);
    pthread_attr_t small;
    pthread_t thread;
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, STACK);
    CHECK(pthread_create(&thread, &small, work, NULL) == 0);
    pthread_join(thread, NULL);
    return MPI_Finalize();
}

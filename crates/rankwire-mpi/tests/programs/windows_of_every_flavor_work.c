/* Ranks: 1 3 */
/* Every flavor of window, in every kind of epoch. */
#include "check.h"

enum { LEN = 4000 };
typedef struct {
    double value;
    int index;
} Located;

static MPI_Win window;
static long *own;
static MPI_Aint starts[8];
static int errors;

static void count_error(MPI_Win *on, int *code, ...) { errors += *on == window; }

static MPI_Aint at(int target, int index) { return starts[target] + index * sizeof(long); }

static void make(int flavor) {
    MPI_Aint start = 0, bytes = LEN * sizeof(long);
    own = flavor < 2 ? malloc(bytes) : NULL;
    if (flavor == 0) MPI_Win_create(own, bytes, 1, MPI_INFO_NULL, WORLD, &window);
    if (flavor == 1) {
        MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &window);
        MPI_Win_attach(window, own, bytes);
        MPI_Get_address(own, &start);
    }
    if (flavor == 2) MPI_Win_allocate(bytes, 1, MPI_INFO_NULL, WORLD, &own, &window);
    if (flavor == 3) MPI_Win_allocate_shared(bytes, 1, MPI_INFO_NULL, WORLD, &own, &window);
    memset(own, 0, bytes);
    MPI_Allgather(&start, 1, MPI_AINT, starts, 1, MPI_AINT, WORLD);
}

static void fences_complete_strided_puts(void) {
    long values[LEN / 2];
    MPI_Datatype every_other;
    MPI_Type_vector(LEN / 2, 1, 2, MPI_LONG, &every_other);
    MPI_Type_commit(&every_other);
    for (int i = 0; i < LEN / 2; i++) values[i] = rank + i;
    MPI_Win_fence(MPI_MODE_NOPRECEDE, window);
    MPI_Put(values, LEN / 2, MPI_LONG, next, at(next, 1), 1, every_other, window);
    MPI_Put(values, 1, MPI_LONG, MPI_PROC_NULL, 0, 1, MPI_LONG, window);
    MPI_Type_free(&every_other);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
    for (int i = 0; i < LEN; i++) CHECK(own[i] == (i % 2 ? previous + i / 2 : 0));
}

static void neighbours_post_and_start(void) {
    MPI_Group all, origin, target;
    long seen = -1;
    int has_ended = 0;
    MPI_Win_get_group(window, &all);
    MPI_Group_incl(all, 1, &previous, &origin);
    MPI_Group_incl(all, 1, &next, &target);
    MPI_Win_post(origin, 0, window);
    MPI_Win_start(target, 0, window);
    MPI_Get(&seen, 1, MPI_LONG, next, at(next, 1), 1, MPI_LONG, window);
    MPI_Win_complete(window);
    while (!has_ended) MPI_Win_test(window, &has_ended);
    CHECK(seen == rank);
}

static void atomics_take_every_predefined_operation(void) {
    long one = 1, old, zero = 0, mine = rank + 1;
    int winners;
    Located pair = {rank + 0.5, rank}, best;
    MPI_Request request;
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, rank, 0, window);
    memset(own, 0, 8 * sizeof(long));
    MPI_Win_unlock(rank, window);
    MPI_Barrier(WORLD);
    MPI_Win_lock_all(0, window);
    for (int i = 0; i < 100; i++) {
        MPI_Fetch_and_op(&one, &old, MPI_LONG, 0, at(0, 0), MPI_SUM, window);
        MPI_Win_flush_local(0, window);
    }
    MPI_Raccumulate(&pair, 1, MPI_DOUBLE_INT, 0, at(0, 4), 1, MPI_DOUBLE_INT, MPI_MAXLOC, window, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_Compare_and_swap(&mine, &zero, &old, MPI_LONG, 0, at(0, 2), window);
    MPI_Win_flush_all(window);
    MPI_Allreduce(&(int){old == 0}, &winners, 1, MPI_INT, MPI_SUM, WORLD);
    MPI_Rget_accumulate(NULL, 0, MPI_DATATYPE_NULL, &best, 1, MPI_DOUBLE_INT, 0, at(0, 4), 1, MPI_DOUBLE_INT,
                        MPI_NO_OP, window, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_Fetch_and_op(NULL, &old, MPI_LONG, 0, at(0, 0), MPI_NO_OP, window);
    MPI_Win_unlock_all(window);
    CHECK(winners == 1 && old == 100 * size && best.index == size - 1);
}

/* A dynamic window's bounds are known only at its target, so that error comes with the flush. */
static void mistakes_reach_the_handler_and_touch_nothing(void) {
    MPI_Errhandler handler;
    long two[2] = {-1, -1}, last = own[LEN - 1];
    MPI_Win_create_errhandler(count_error, &handler);
    MPI_Win_set_errhandler(window, handler);
    MPI_Errhandler_free(&handler);
    errors = 0;
    CHECK(class_of(MPI_Put(two, 1, MPI_LONG, next, at(next, 0), 1, MPI_LONG, window)) == MPI_ERR_RMA_SYNC);
    CHECK(class_of(MPI_Win_unlock(next, window)) == MPI_ERR_RMA_SYNC);
    MPI_Win_lock(MPI_LOCK_SHARED, next, 0, window);
    CHECK(class_of(MPI_Win_fence(0, window)) == MPI_ERR_RMA_SYNC);
    CHECK(class_of(MPI_Win_free(&window)) == MPI_ERR_RMA_SYNC);
    int code = MPI_Put(two, 2, MPI_LONG, next, at(next, LEN - 1), 2, MPI_LONG, window);
    CHECK(class_of(code ? code : MPI_Win_flush(next, window)) == MPI_ERR_RMA_RANGE);
    MPI_Win_unlock(next, window);
    MPI_Barrier(WORLD);
    CHECK(errors == 5 && own[LEN - 1] == last);
}

static void attributes_describe_it(int flavor) {
    int flavors[] = {MPI_WIN_FLAVOR_CREATE, MPI_WIN_FLAVOR_DYNAMIC, MPI_WIN_FLAVOR_ALLOCATE, MPI_WIN_FLAVOR_SHARED};
    int *told, flag, unit;
    long *base;
    MPI_Aint bytes;
    MPI_Win_get_attr(window, MPI_WIN_CREATE_FLAVOR, &told, &flag);
    CHECK(flag && *told == flavors[flavor]);
    MPI_Win_get_attr(window, MPI_WIN_BASE, &base, &flag);
    CHECK(base == (flavor == 1 ? NULL : own) && MPI_Win_fromint(MPI_Win_toint(window)) == window);
    if (flavor != 3) return;
    MPI_Win_shared_query(window, 0, &bytes, &unit, &base);
    CHECK(bytes == LEN * sizeof(long) && base + rank * LEN == own && base[0] == 100 * size);
}

int main(void) {
    start(MPI_THREAD_SINGLE);
    for (int flavor = 0; flavor < 4; flavor++) {
        make(flavor);
        fences_complete_strided_puts();
        neighbours_post_and_start();
        atomics_take_every_predefined_operation();
        mistakes_reach_the_handler_and_touch_nothing();
        attributes_describe_it(flavor);
        MPI_Win_free(&window);
        if (flavor < 2) free(own);
    }
    return MPI_Finalize();
}

/* What the wrappers for MPICH's ABI and for Fortran share. CALL(Name) is the function beneath. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "handle_kinds.h"

/* The standard ABI keeps the values below this for predefined handles. */
enum { FIRST_MADE = 4096 };

/* MPI_Comm_toint, MPI_Comm_fromint and their like, for each kind of handle. */
int rankwire_to_int(size_t kind, void *handle);
void *rankwire_from_int(size_t kind, int integer);

#define INLINE static inline __attribute__((always_inline, unused))
#define NOT_INLINE static __attribute__((noinline))
#define COLD static __attribute__((cold, noinline, unused))
#define LIKELY(condition) __builtin_expect(!!(condition), 1)
/* A tool may replace such a name, and then calls the other. */
#define ALIAS(name, target) extern __typeof(target) name __attribute__((weak, alias(#target)))

/* The cache of src/integers.rs, which has the newest handle whose low half is that integer. */
INLINE intptr_t *recent(size_t kind, int integer) {
    extern intptr_t rankwire_recent_handles[][2048];
    return &rankwire_recent_handles[kind][(unsigned)(integer ^ integer >> 17) % 2048];
}

static void stop(const char *why) {
    fprintf(stderr, "rankwire: %s\n", why);
    abort();
}

static void *allocate(size_t count, size_t size) {
    void *memory = calloc(count ? count : 1, size);
    if (!memory) stop("out of memory while converting the arguments of a call");
    return memory;
}

INLINE void free_owned(void *variable) {
    if (*(void **)variable) free(*(void **)variable);
}

#define OWNED __attribute__((cleanup(free_owned)))

/* Marks an output that the call has not written. */
#define UNSET(type) ((type)(intptr_t)INT32_MIN)

#define FOR_EACH(name) for (int64_t i = 0; i < name##_length; i++)

/* Makes NAME_c, an array whose element i is `initial`. It is null unless the argument is given. */
#define COPY_IN(type, name, is_given, length, initial) \
    ROOM_FOR(type, name, is_given, length);            \
    FOR_EACH(name) name##_c[i] = initial

#define ROOM_FOR(type, name, is_given, length)                                         \
    int64_t name##_length = (is_given) ? (length) : 0;                                 \
    type name##_stack[__builtin_choose_expr(__builtin_constant_p(length), 1, 256)];    \
    OWNED type *name##_heap = name##_length > (int64_t)(sizeof name##_stack / sizeof(type)) \
                                  ? allocate(name##_length, sizeof(type))              \
                                  : NULL;                                              \
    type *name##_c = !(is_given) ? NULL : name##_heap ? name##_heap : name##_stack

#define COPY_OUT(type, name, convert) \
    FOR_EACH(name) if (name##_c[i] != UNSET(type)) name[i] = convert(name##_c[i])

/* How many blocks each side of MPI_Alltoallw has. */
static int peers(MPI_Comm comm) {
    int is_inter = 0, size = 0;
    if (CALL(Comm_test_inter)(comm, &is_inter) != MPI_SUCCESS) return 0;
    (is_inter ? CALL(Comm_remote_size) : CALL(Comm_size))(comm, &size);
    return size;
}

static int neighbors(MPI_Comm comm, int is_outgoing) {
    int topology = MPI_UNDEFINED, degrees[2] = {0, 0}, other = 0;
    CALL(Topo_test)(comm, &topology);
    if (topology == MPI_CART) {
        CALL(Cartdim_get)(comm, &other);
        return 2 * other;
    } else if (topology == MPI_GRAPH) {
        CALL(Comm_rank)(comm, &other);
        CALL(Graph_neighbors_count)(comm, other, &degrees[is_outgoing]);
    } else if (topology == MPI_DIST_GRAPH) {
        CALL(Dist_graph_neighbors_count)(comm, &degrees[0], &degrees[1], &other);
    }
    return degrees[is_outgoing];
}

/* Tells a communicator's handler of something that is not provided, and gives the code. */
static int refuse(MPI_Comm comm, const char *why) {
    int code = MPI_ERR_UNSUPPORTED_OPERATION;
    CALL(Add_error_code)(MPI_ERR_UNSUPPORTED_OPERATION, &code);
    CALL(Add_error_string)(code, why);
    CALL(Comm_call_errhandler)(comm, code);
    return code;
}

/*
 * A callback's arguments need converting too, and some callbacks have no argument for a state. So
 * each of the program's functions gets a trampoline, which passes it to an adapter. A callback has
 * at most six arguments, all integers or pointers, so they are in registers whatever their types.
 */
#define WORDS intptr_t a, intptr_t b, intptr_t c, intptr_t d, intptr_t e, intptr_t f
typedef int adapter(void *function, WORDS);

static struct {
    adapter *adapt;
    void *function;
} callbacks[512];

#define EIGHT(X, n) X(n##0) X(n##1) X(n##2) X(n##3) X(n##4) X(n##5) X(n##6) X(n##7)
#define SIXTY_FOUR(X, n) \
    EIGHT(X, n##0) EIGHT(X, n##1) EIGHT(X, n##2) EIGHT(X, n##3) \
    EIGHT(X, n##4) EIGHT(X, n##5) EIGHT(X, n##6) EIGHT(X, n##7)
/* The numbers are octal. */
#define EACH_CALLBACK(X) \
    SIXTY_FOUR(X, 00) SIXTY_FOUR(X, 01) SIXTY_FOUR(X, 02) SIXTY_FOUR(X, 03) \
    SIXTY_FOUR(X, 04) SIXTY_FOUR(X, 05) SIXTY_FOUR(X, 06) SIXTY_FOUR(X, 07)

#define TRAMPOLINE(n) \
    static int trampoline_##n(WORDS) { return callbacks[n].adapt(callbacks[n].function, a, b, c, d, e, f); }
#define ITS_ADDRESS(n) trampoline_##n,
EACH_CALLBACK(TRAMPOLINE)

static void *adapted(void *adapt, void *function) {
    static void *const trampolines[] = {EACH_CALLBACK(ITS_ADDRESS)};
    static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    if (!function) return NULL;
    pthread_mutex_lock(&mutex);
    size_t n = 0;
    while (callbacks[n].function && (callbacks[n].function != function || callbacks[n].adapt != adapt))
        if (++n == sizeof callbacks / sizeof *callbacks)
            stop("512 different callback functions are the limit; use each for several objects");
    if (!callbacks[n].function) callbacks[n].adapt = adapt, callbacks[n].function = function;
    pthread_mutex_unlock(&mutex);
    return trampolines[n];
}

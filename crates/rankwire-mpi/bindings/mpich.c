/*
 * libmpi.so.12: MPICH's ABI, as a translation to the standard one.
 * SET_in turns one of MPICH's values into the standard's, and SET_out turns it back.
 */
#include "rankwire_mpi.h"

#include "mpich_values.h"

#define CALL(name) rankwire_MPI_##name
#include "wrapper.h"

#define CASE_IN(theirs, ours) case theirs: return (intptr_t)ours;
#define CASE_OUT(theirs, ours) case (intptr_t)ours: return theirs;

/* Integers. One that is no constant stays as it is. */

#define SET(set)                                      \
    static inline int64_t set##_in(int64_t value) {   \
        switch (value) { EACH_##set(CASE_IN) }        \
        return value;                                 \
    }                                                 \
    static inline int64_t set##_out(int64_t value) {  \
        switch (value) { EACH_##set(CASE_OUT) }       \
        return value;                                 \
    }
SET(error) SET(thread) SET(order) SET(distribution) SET(combiner) SET(typeclass)
SET(likeness) SET(topology) SET(split) SET(lock) SET(flavor) SET(model) SET(whence) SET(key)
SET(verbosity) SET(binding) SET(scope) SET(pvar_class) SET(safety) SET(ordering) SET(displacement)

/* The standard's constant is a valid block size, for which src/datatype/array.rs takes a stand-in. */
static int darg_in(int value) {
    if (value == MPI_DISTRIBUTE_DFLT_DARG) return INT32_MIN;
    return value == MPICH_DISTRIBUTE_DFLT_DARG ? MPI_DISTRIBUTE_DFLT_DARG : value;
}

static int darg_out(int value) {
    if (value == INT32_MIN) return MPI_DISTRIBUTE_DFLT_DARG;
    return value == MPI_DISTRIBUTE_DFLT_DARG ? MPICH_DISTRIBUTE_DFLT_DARG : value;
}

#define BIT_IN(theirs, ours) if (value & theirs) others &= ~theirs, known |= ours;
#define BIT_OUT(theirs, ours) BIT_IN(ours, theirs)
#define BITS_BY(name, each, bit)              \
    static inline int name(int value) {       \
        int others = value, known = 0;        \
        each(bit) return others | known;      \
    }
BITS_BY(assertion_in, EACH_assertion, BIT_IN)
BITS_BY(amode_in, EACH_amode, BIT_IN)
BITS_BY(amode_out, EACH_amode, BIT_OUT)

/* A negative rank or tag that MPICH refuses must not pass for one of the standard's constants. */
#define NUMBER(set, refused, stays_refused)                   \
    INLINE int set##_in(int value) {                          \
        if (LIKELY(value >= 0)) return value;                 \
        switch (value) { EACH_##set(CASE_IN) }                \
        return value == refused ? stays_refused : value;      \
    }                                                         \
    INLINE int set##_out(int value) {                         \
        if (LIKELY(value >= 0)) return value;                 \
        switch (value) { EACH_##set(CASE_OUT) }               \
        return value;                                         \
    }
NUMBER(rank, MPI_ROOT, MPICH_ANY_SOURCE)
NUMBER(tag, MPI_ANY_TAG, MPICH_ANY_TAG)

/* The codes that a program adds lie above MPI_ERR_LASTCODE. */
enum { ADDED_CODES_SHIFT = MPICH_ERR_LASTCODE - MPI_ERR_LASTCODE };

static int code_in(int code) {
    return code >= MPICH_ERR_LASTCODE ? code - ADDED_CODES_SHIFT : error_in(code);
}

COLD int failure_out(int code) {
    int is_added = code >= MPI_ERR_LASTCODE && code < MPICH_ERR_LASTCODE;
    return is_added ? code + ADDED_CODES_SHIFT : error_out(code);
}

INLINE int code_out(int code) {
    return LIKELY(code == MPI_SUCCESS) ? code : failure_out(code);
}

__attribute__((constructor)) static void lend_codes_to_the_library(void) {
    void rankwire_set_mpich_codes(int translate(int));
    rankwire_set_mpich_codes(failure_out);
}

/* Handles. One that the program has made is the integer that MPI_Comm_toint and its like give. */

#define NUMBER_OF(kind, number, type) kind##_number = number,
enum { EACH_HANDLE_KIND(NUMBER_OF) };

/* The least of MPICH's predefined handles. */
enum { FIRST_PREDEFINED = MPICH_COMM_NULL };

INLINE intptr_t made_in(int kind, int handle) {
    /* src/foreign.rs knows this stamp on a predefined handle for one of the standard ABI's. */
    if ((unsigned)handle < FIRST_MADE) return handle ? (intptr_t)1 << 32 | handle : 0;
    /* A predefined handle that rankwire lacks, such as MPI_UB, becomes one that nothing accepts. */
    if (kind != Request_number && (unsigned)handle >= FIRST_PREDEFINED) return FIRST_MADE - 1;
    return (intptr_t)rankwire_from_int(kind, handle);
}

/* KIND_word and KIND_int convert any handle. */
#define HANDLE(kind, type, linkage)                                          \
    linkage intptr_t kind##_word(int handle) {                               \
        switch (handle) { EACH_##kind(CASE_IN) }                             \
        return made_in(kind##_number, handle);                               \
    }                                                                        \
    linkage int kind##_int(type handle) {                                    \
        switch ((intptr_t)handle) { EACH_##kind(CASE_OUT) }                  \
        return rankwire_to_int(kind##_number, handle);                       \
    }
#define HANDLE_OUT(kind, type, linkage) \
    HANDLE(kind, type, linkage) INLINE int kind##_out(type handle) { return kind##_int(handle); }
#define PLAIN_HANDLE(kind, type) \
    HANDLE_OUT(kind, type, static) INLINE type kind##_in(int handle) { return (type)kind##_word(handle); }
PLAIN_HANDLE(Errhandler, MPI_Errhandler) PLAIN_HANDLE(Group, MPI_Group) PLAIN_HANDLE(Info, MPI_Info)
PLAIN_HANDLE(Message, MPI_Message) PLAIN_HANDLE(Session, MPI_Session)
PLAIN_HANDLE(X_Stream, MPIX_Stream)

/* The other kinds are on the path of small messages. KIND_quick makes no call, and gives 0 if it cannot tell. */
HANDLE_OUT(Comm, MPI_Comm, COLD) HANDLE_OUT(Win, MPI_Win, COLD) HANDLE_OUT(Op, MPI_Op, COLD)
HANDLE_OUT(Datatype, MPI_Datatype, COLD) HANDLE_OUT(Request, MPI_Request, NOT_INLINE)

/* A handle that the program has made is in the cache, unless another has taken its place. */
INLINE intptr_t cached(size_t kind, int handle) {
    intptr_t found = __atomic_load_n(recent(kind, handle), __ATOMIC_RELAXED);
    return LIKELY((int)found == handle) ? found : 0;
}

INLINE intptr_t Comm_quick(int handle) {
    if (LIKELY(handle == MPICH_COMM_WORLD)) return (intptr_t)MPI_COMM_WORLD;
    return handle == MPICH_COMM_SELF ? (intptr_t)MPI_COMM_SELF : cached(Comm_number, handle);
}

INLINE intptr_t Win_quick(int handle) { return cached(Win_number, handle); }

/* Predefined datatypes and operators differ in their last byte, except the few that are negative. */
#define ENTRY(theirs, ours) [theirs < 0 ? 255 : theirs & 255] = {theirs, (intptr_t)ours},
#define TABLE(kind)                                                                       \
    INLINE intptr_t kind##_quick(int handle) {                                            \
        static const struct { int theirs, ours; } table[256] = {EACH_##kind(ENTRY)};      \
        if (!LIKELY(table[handle & 255].theirs == handle)) return cached(kind##_number, handle); \
        intptr_t ours = table[handle & 255].ours;                                         \
        /* An empty place could match only the handle 0, whose place the null handle has. */ \
        if (!ours) __builtin_unreachable();                                               \
        return ours;                                                                      \
    }
TABLE(Datatype) TABLE(Op)

#define QUICK_HANDLE(kind) \
    INLINE MPI_##kind kind##_in(int handle) { return (MPI_##kind)(kind##_quick(handle) ?: kind##_word(handle)); }
QUICK_HANDLE(Comm) QUICK_HANDLE(Win) QUICK_HANDLE(Datatype) QUICK_HANDLE(Op)

/*
 * In src/request/handles.rs, this bit and the top one mark a send that ended as it was posted. The
 * rest of its handle is its status, which the standard leaves undefined, so it is not looked up.
 */
enum { SENT = 1 << 29 };
_Static_assert(MPICH_REQUEST_NULL & SENT, "one test sets both apart from other requests");

INLINE MPI_Request Request_in(int handle) {
    if (handle & SENT)
        return LIKELY(handle != MPICH_REQUEST_NULL) ? (MPI_Request)(INTPTR_MIN | handle) : MPI_REQUEST_NULL;
    intptr_t found = __atomic_load_n(recent(Request_number, handle), __ATOMIC_RELAXED);
    return (MPI_Request)(LIKELY((int)found == handle) ? found : Request_word(handle));
}

/* A file's handle is a pointer in both. */
INLINE MPI_File File_in(MPI_File file) { return file ? file : MPI_FILE_NULL; }
INLINE MPI_File File_out(MPI_File file) { return file == MPI_FILE_NULL ? NULL : file; }
static int file_to_int(MPI_File file) { return file ? rankwire_to_int(File_number, file) : 0; }
static MPI_File file_from_int(int file) { return file ? rankwire_from_int(File_number, file) : NULL; }

/* Buffers. MPI_IN_PLACE and MPI_BUFFER_AUTOMATIC have the other sign. */

INLINE void *buffer_in(const void *buffer) {
    if (LIKELY((uintptr_t)buffer < (uintptr_t)MPICH_BUFFER_AUTOMATIC)) return (void *)buffer;
    /* This keeps the compiler from working out both cases, which costs more than the branch. */
    __asm__ volatile("");
    return (void *)-(uintptr_t)buffer;
}

static void buffer_out(void **buffer) {
    if (*buffer == MPI_BUFFER_AUTOMATIC) *buffer = (void *)MPICH_BUFFER_AUTOMATIC;
}

/* Statuses. The standard's has the fields of src/status.rs. */

typedef struct {
    unsigned bytes_low, bytes_high_and_cancelled;
    int source, tag, error;
} mpich_status;

#define IS_WANTED(status) ((uintptr_t)(status) > MPICH_STATUS_IGNORE)

INLINE void unset_status(MPI_Status *status) {
    memcpy(status, (const int[4]){UNSET(int), 0, UNSET(int), 0}, sizeof(int[4]));
}

/* The error may never have been set, so it is left out. */
INLINE MPI_Status status_in(const mpich_status *status) {
    unsigned high = status->bytes_high_and_cancelled;
    return (MPI_Status){rank_in(status->source), tag_in(status->tag), UNSET(int), {high & 1,
            status->bytes_low, high >> 1}};
}

INLINE void status_out(mpich_status *to, const MPI_Status *status) {
    if (status->MPI_ERROR != UNSET(int)) to->error = code_out(status->MPI_ERROR);
    if (status->MPI_SOURCE == UNSET(int)) return;
    to->source = rank_out(status->MPI_SOURCE);
    to->tag = tag_out(status->MPI_TAG);
    to->bytes_low = status->MPI_internal[1];
    to->bytes_high_and_cancelled = (unsigned)status->MPI_internal[2] << 1 | (status->MPI_internal[0] != 0);
}

/* The arrays of MPI_Waitall and its like, which are long enough for a loop's own cost to matter. */

#define UNROLLED _Pragma("GCC unroll 4") for (int64_t i = 0; i < length; i++)

NOT_INLINE void Requests_in(MPI_Request *to, const int *handles, int64_t length) {
    UNROLLED to[i] = Request_in(handles[i]);
}

/* No call changes a handle in an array, except to the null one. */
NOT_INLINE void Requests_out(int *to, const MPI_Request *requests, int64_t length) {
    UNROLLED {
        if (LIKELY(requests[i] == MPI_REQUEST_NULL)) to[i] = MPICH_REQUEST_NULL;
    }
}

NOT_INLINE void unset_statuses(MPI_Status *statuses, int64_t length) {
    UNROLLED unset_status(statuses + i);
}

/* A status with no constant in it, of a message below 4 GiB that has succeeded, is only reordered. */
NOT_INLINE void statuses_out(mpich_status *to, const MPI_Status *from, int64_t length) {
    typedef uint64_t pair __attribute__((aligned(4), may_alias));
    const MPI_Status *end = from + length;
    _Pragma("GCC unroll 4") for (; from < end; from++, to++) {
        const pair *fields = (const pair *)from;
        uint64_t source_and_tag = fields[0], error_and_cancelled = fields[1], bytes = fields[2];
        if (error_and_cancelled | (source_and_tag & 0x8000000080000000) | bytes >> 32) break;
        ((pair *)to)[0] = bytes, ((pair *)to)[1] = source_and_tag, to->error = MPI_SUCCESS;
    }
    while (from < end) status_out(to++, from++);
}

static int copy_status(const void *from, void *to) {
    /* The library raises the error for a null pointer. */
    if (!IS_WANTED(from) || !IS_WANTED(to)) return code_out(CALL(Status_c2f)(NULL, NULL));
    memcpy(to, from, sizeof(mpich_status));
    return MPI_SUCCESS;
}

static inline int refuse_late_status(void) {
    return code_out(refuse(MPI_COMM_SELF, "under MPICH's ABI an enqueued call gives no status; pass MPI_STATUS_IGNORE"));
}

/* Constants that come back inside other results. */

static void attribute_out(int key, int **value) {
    static int io, host, last_code, flavors[4], model;
    switch (key) {
    case MPI_IO: io = rank_out(**value), *value = &io; break;
    case MPI_HOST: host = rank_out(**value), *value = &host; break;
    case MPI_LASTUSEDCODE: last_code = code_out(**value), *value = &last_code; break;
    case MPI_WIN_MODEL: model = model_out(**value), *value = &model; break;
    case MPI_WIN_CREATE_FLAVOR: {
        int *flavor = &flavors[**value - MPI_WIN_FLAVOR_CREATE];
        *flavor = flavor_out(**value), *value = flavor;
    }
    }
}

/* Only a failed spawn leaves codes other than success, and only at its root. */
static void spawn_codes_out(int outcome, int root, MPI_Comm comm, int count, const int *ranks, int *codes) {
    int class = MPI_SUCCESS, own = -1;
    if (outcome != MPI_SUCCESS) CALL(Error_class)(outcome, &class);
    if (class == MPI_ERR_SPAWN && ranks && codes) CALL(Comm_rank)(comm, &own);
    for (int program = 0; own >= 0 && own == root && program < count; program++)
        for (int i = 0; i < ranks[program]; i++) *codes++ = code_out(class);
}

static void contents_out(MPI_Datatype datatype, int *integers) {
    MPI_Count count, other;
    int combiner;
    CALL(Type_get_envelope_c)(datatype, &count, &other, &other, &other, &combiner);
    if (combiner != MPI_COMBINER_SUBARRAY && combiner != MPI_COMBINER_DARRAY) return;
    int *order = integers + count - 1;
    *order = order_out(*order);
    /* The distributions, their arguments and the grid's sizes come before the order. */
    for (int i = 0, ndims = combiner == MPI_COMBINER_DARRAY ? integers[2] : 0; i < ndims; i++) {
        order[i - 3 * ndims] = distribution_out(order[i - 3 * ndims]);
        order[i - 2 * ndims] = darg_out(order[i - 2 * ndims]);
    }
}

/* Adapters, each named for the type of the callback. */

#define ATTRIBUTE_ADAPTERS(kind, type, copy_name, delete_name)                                         \
    static int copy_name(int (*copy)(int, int, void *, void *, void *, int *), type object, int key,   \
                         void *state, void *in, void *out, int *keep) {                                \
        return code_in(copy(kind##_out(object), key, state, in, out, keep));                           \
    }                                                                                                  \
    static int delete_name(int (*delete)(int, int, void *, void *), type object, int key, void *value, \
                           void *state) {                                                              \
        return code_in(delete(kind##_out(object), key, value, state));                                 \
    }
ATTRIBUTE_ADAPTERS(Comm, MPI_Comm, adapt_Comm_copy_attr_function, adapt_Comm_delete_attr_function)
ATTRIBUTE_ADAPTERS(Datatype, MPI_Datatype, adapt_Type_copy_attr_function,
                   adapt_Type_delete_attr_function)
ATTRIBUTE_ADAPTERS(Win, MPI_Win, adapt_Win_copy_attr_function, adapt_Win_delete_attr_function)
#define adapt_Copy_function adapt_Comm_copy_attr_function
#define adapt_Delete_function adapt_Comm_delete_attr_function

#define HANDLER_ADAPTER(kind, theirs)                                                               \
    static void adapt_##kind##_errhandler_function(void (*handler)(theirs *, int *, ...),           \
                                                   MPI_##kind *object, int *code) {                 \
        handler(&(theirs){kind##_out(*object)}, &(int){code_out(*code)}, NULL);                     \
    }
HANDLER_ADAPTER(Comm, int) HANDLER_ADAPTER(Win, int) HANDLER_ADAPTER(Session,
        int) HANDLER_ADAPTER(File, MPI_File)

static void adapt_User_function(void (*reduce)(void *, void *, void *, int *), void *in,
                                void *inout, void *count, MPI_Datatype *datatype) {
    reduce(in, inout, count, &(int){Datatype_out(*datatype)});
}
#define adapt_User_function_c adapt_User_function

static int adapt_Grequest_query_function(int (*query)(void *, mpich_status *), void *state,
                                         MPI_Status *status) {
    mpich_status theirs = {0};
    status_out(&theirs, status);
    int code = query(state, &theirs);
    *status = status_in(&theirs);
    status->MPI_ERROR = code_in(theirs.error);
    return code_in(code);
}

static int adapt_Grequest_cancel_function(int (*cancel)(void *, int), void *state, int is_complete) {
    return code_in(cancel(state, is_complete));
}

static int adapt_Grequest_free_function(int (*release)(void *), void *state) {
    return code_in(release(state));
}

#define CONVERSION_ADAPTER(name, counter)                                                           \
    static int name(int (*convert)(void *, int, counter, void *, MPI_Offset, void *), void *user,   \
                    MPI_Datatype datatype, counter count, void *file, MPI_Offset at, void *state) { \
        return code_in(convert(user, Datatype_out(datatype), count, file, at, state));              \
    }
CONVERSION_ADAPTER(adapt_Datarep_conversion_function, int)
CONVERSION_ADAPTER(adapt_Datarep_conversion_function_c, MPI_Count)

static int adapt_Datarep_extent_function(int (*measure)(int, MPI_Aint *, void *),
                                         MPI_Datatype datatype, MPI_Aint *extent, void *state) {
    return code_in(measure(Datatype_out(datatype), extent, state));
}

static void adapt_T_event_cb_function(void (*tell)(void *, void *, int, void *), void *event,
                                      void *registration, int safety, void *state) {
    tell(event, registration, safety_out(safety), state);
}

static void adapt_T_event_free_cb_function(void (*tell)(void *, int, void *), void *registration,
                                           int safety, void *state) {
    tell(registration, safety_out(safety), state);
}

static void adapt_T_event_dropped_cb_function(void (*tell)(MPI_Count, void *, int, int, void *),
        MPI_Count count, void *registration, int source, int safety, void *state) {
    tell(count, registration, source, safety_out(safety), state);
}

/* MPI 3 removed the datatypes MPI_LB and MPI_UB, which set the bounds of a struct. MPICH keeps them. */

enum { MPICH_LB = 0x4c000010, MPICH_UB = 0x4c000011 };

static int has_bound_markers(int count, const int *types) {
    for (int i = 0; types && i < count; i++)
        if (types[i] == MPICH_LB || types[i] == MPICH_UB) return 1;
    return 0;
}

/* Makes the struct of the other members, and resizes it. */
static int bounded_struct(int count, const int *lengths, const MPI_Aint *offsets, const int *types,
                          int *made) {
    /* The library raises the error for a null pointer. */
    if (!lengths || !offsets || !made) return code_out(CALL(Type_commit)(NULL));
    OWNED int *kept_lengths = allocate(count, sizeof(int));
    OWNED MPI_Aint *kept_offsets = allocate(count, sizeof(MPI_Aint));
    OWNED MPI_Datatype *kept_types = allocate(count, sizeof(MPI_Datatype));
    MPI_Aint lb = INTPTR_MAX, ub = INTPTR_MIN, own_lb, own_extent;
    int kept = 0;
    for (int i = 0; i < count; i++) {
        if (types[i] == MPICH_LB) {
            if (lengths[i] > 0 && offsets[i] < lb) lb = offsets[i];
        } else if (types[i] == MPICH_UB) {
            if (lengths[i] > 0 && offsets[i] > ub) ub = offsets[i];
        } else {
            kept_lengths[kept] = lengths[i], kept_offsets[kept] = offsets[i];
            kept_types[kept++] = Datatype_in(types[i]);
        }
    }
    MPI_Datatype members, resized;
    int code = CALL(Type_create_struct)(kept, kept_lengths, kept_offsets, kept_types, &members);
    if (code != MPI_SUCCESS) return code_out(code);
    CALL(Type_get_extent)(members, &own_lb, &own_extent);
    if (lb == INTPTR_MAX) lb = own_lb;
    if (ub == INTPTR_MIN) ub = own_lb + own_extent;
    code = CALL(Type_create_resized)(members, lb, ub - lb, &resized);
    CALL(Type_free)(&members);
    if (code == MPI_SUCCESS) *made = Datatype_out(resized);
    return code_out(code);
}

#define ABSENT(name) \
    int name(void) { return code_out(refuse(MPI_COMM_SELF, #name ": rankwire does not provide this function")); }

#include "mpich_functions.h"

/* What MPICH's header makes a symbol of. Any value will do for these, so they have the standard's. */

int *const unweighted __asm__("MPI_UNWEIGHTED") = MPI_UNWEIGHTED;
int *const weights_empty __asm__("MPI_WEIGHTS_EMPTY") = MPI_WEIGHTS_EMPTY;
void *const all_handles __asm__("MPI_T_PVAR_ALL_HANDLES") = MPI_T_PVAR_ALL_HANDLES;

/* libmpifort.so.12 sets these. */
void *f_status_ignore __asm__("MPI_F_STATUS_IGNORE"), *f_statuses_ignore __asm__("MPI_F_STATUSES_IGNORE");
void *f08_status_ignore __asm__("MPI_F08_STATUS_IGNORE"), *f08_statuses_ignore __asm__("MPI_F08_STATUSES_IGNORE");

int MPIR_Dup_fn(int object, int key, void *state, void *in, void **out, int *keep) {
    *out = in, *keep = 1;
    return MPI_SUCCESS;
}

/* MPI 3 removed these, and MPICH keeps them. */

ALIAS(MPI_Address, PMPI_Get_address);
ALIAS(MPI_Errhandler_create, PMPI_Comm_create_errhandler);
ALIAS(MPI_Errhandler_get, PMPI_Comm_get_errhandler);
ALIAS(MPI_Errhandler_set, PMPI_Comm_set_errhandler);
ALIAS(MPI_Type_hindexed, PMPI_Type_create_hindexed);
ALIAS(MPI_Type_hvector, PMPI_Type_create_hvector);
ALIAS(MPI_Type_struct, PMPI_Type_create_struct);

int MPI_Type_extent(int datatype, MPI_Aint *extent) {
    return PMPI_Type_get_extent(datatype, &(MPI_Aint){0}, extent);
}

int MPI_Type_lb(int datatype, MPI_Aint *lb) {
    return PMPI_Type_get_extent(datatype, lb, &(MPI_Aint){0});
}

int MPI_Type_ub(int datatype, MPI_Aint *ub) {
    MPI_Aint lb, code = PMPI_Type_get_extent(datatype, &lb, ub);
    if (code == MPI_SUCCESS) *ub += lb;
    return code;
}

/*
 * Fortran's procedures, over the C functions. It is compiled once for each ABI, with MPICH_ABI
 * defined for MPICH's. The symbols are MPICH's in both, since its ABI fixes them and ours does not.
 */
#include <mpi.h>
#include <search.h>

#define CALL(name) PMPI_##name
#include "wrapper.h"

/* Handles. */

#ifdef MPICH_ABI
#define HANDLE(kind, number, type)                                                        \
    INLINE type kind##_in(MPI_Fint handle) {                                              \
        return _Generic((type)0, MPI_File: PMPI_File_f2c(handle), default: handle);       \
    }                                                                                     \
    INLINE MPI_Fint kind##_out(type handle) {                                             \
        return _Generic(handle, MPI_File: PMPI_File_c2f((MPI_File)(intptr_t)handle), default: handle); \
    }
#else
#define HANDLE(kind, number, type)                                                        \
    INLINE type kind##_in(MPI_Fint handle) {                                              \
        return handle < FIRST_MADE ? (type)(intptr_t)handle : rankwire_from_int(number, handle); \
    }                                                                                     \
    INLINE MPI_Fint kind##_out(type handle) {                                             \
        return (uintptr_t)handle < FIRST_MADE ? (intptr_t)handle : rankwire_to_int(number, handle); \
    }
#endif
EACH_HANDLE_KIND(HANDLE)

/* The constants that are told by their addresses: mpif.h's common blocks, then mpi_f08's variables. */

#define SHARED __attribute__((weak, aligned(16)))
SHARED struct { MPI_Fint bottom, in_place; MPI_Status status_ignore; } mpipriv1_;
SHARED struct { MPI_Status statuses_ignore; MPI_Fint errcodes_ignore; } mpipriv2_;
SHARED struct { char argvs_null, argv_null; } mpiprivc_;
SHARED MPI_Fint mpifcmb5_, mpifcmb9_, mpifcmba_;

#define F08(name) __mpi_f08_link_constants_MOD_mpi_##name
SHARED MPI_Fint MPIR_F08_MPI_BOTTOM, MPIR_F08_MPI_IN_PLACE;
SHARED MPI_Status MPIR_F08_MPI_STATUS_IGNORE_OBJ, MPIR_F08_MPI_STATUSES_IGNORE_OBJ;
SHARED MPI_Fint F08(unweighted), F08(weights_empty), F08(buffer_automatic), F08(errcodes_ignore);
SHARED char F08(argv_null), F08(argvs_null);

INLINE void *buffer_in(void *given) {
    if (given == &mpipriv1_.in_place || given == &MPIR_F08_MPI_IN_PLACE) return MPI_IN_PLACE;
    if (given == &mpipriv1_.bottom || given == &MPIR_F08_MPI_BOTTOM) return MPI_BOTTOM;
    return given;
}

static void *attached_in(void *given) {
    return given == &mpifcmba_ || given == &F08(buffer_automatic) ? MPI_BUFFER_AUTOMATIC : given;
}

static void buffer_out(void **buffer) {
    if (*buffer == MPI_BUFFER_AUTOMATIC) *buffer = &F08(buffer_automatic);
}

INLINE void *status_in(void *given) {
    int is_ignored = given == &mpipriv1_.status_ignore || given == &mpipriv2_.statuses_ignore ||
                     given == &MPIR_F08_MPI_STATUS_IGNORE_OBJ ||
                             given == &MPIR_F08_MPI_STATUSES_IGNORE_OBJ;
    return is_ignored ? MPI_STATUS_IGNORE : given;
}

static void *weights_in(void *given) {
    if (given == &mpifcmb5_ || given == &F08(unweighted)) return MPI_UNWEIGHTED;
    return given == &mpifcmb9_ || given == &F08(weights_empty) ? MPI_WEIGHTS_EMPTY : given;
}

static void *errcodes_in(void *given) {
    return given == &mpipriv2_.errcodes_ignore || given == &F08(errcodes_ignore) ?
            MPI_ERRCODES_IGNORE : given;
}

#ifdef MPICH_ABI
__attribute__((constructor)) static void tell_c_of_ignored_statuses(void) {
    extern void *status __asm__("MPI_F_STATUS_IGNORE"), *statuses __asm__("MPI_F_STATUSES_IGNORE");
    extern void *f08_status __asm__("MPI_F08_STATUS_IGNORE"), *f08_statuses __asm__("MPI_F08_STATUSES_IGNORE");
    status = &mpipriv1_.status_ignore, statuses = &mpipriv2_.statuses_ignore;
    f08_status = &MPIR_F08_MPI_STATUS_IGNORE_OBJ, f08_statuses = &MPIR_F08_MPI_STATUSES_IGNORE_OBJ;
}
#endif

static void count_from_one(int *indices, int count, int outcome) {
    int class = outcome;
    if (outcome != MPI_SUCCESS) CALL(Error_class)(outcome, &class);
    for (int i = 0; (class == MPI_SUCCESS || class == MPI_ERR_IN_STATUS) && i < count; i++) indices[i]++;
}

#include "fortran_strings.h"

/*
 * Attributes. C sees one that Fortran has set as a pointer to its value, and Fortran sees one that
 * C has set as the pointer itself. Equal values share a cell, which is never freed.
 */

static pthread_mutex_t cells_mutex = PTHREAD_MUTEX_INITIALIZER;
static void *cells_by_value, *cells_by_address;

static int compare_values(const void *a, const void *b) {
    return (*(MPI_Aint *)a > *(MPI_Aint *)b) - (*(MPI_Aint *)a < *(MPI_Aint *)b);
}

static int compare_addresses(const void *a, const void *b) {
    return ((uintptr_t)a > (uintptr_t)b) - ((uintptr_t)a < (uintptr_t)b);
}

static void *attribute_in(MPI_Aint value) {
    pthread_mutex_lock(&cells_mutex);
    MPI_Aint **found = tfind(&value, &cells_by_value, compare_values);
    MPI_Aint *cell = found ? *found : allocate(1, sizeof value);
    if (!found) {
        *cell = value;
        if (!tsearch(cell, &cells_by_value, compare_values) ||
            !tsearch(cell, &cells_by_address, compare_addresses))
            stop("out of memory while setting an attribute");
    }
    pthread_mutex_unlock(&cells_mutex);
    return cell;
}

static MPI_Aint attribute_out(int key, void *value) {
    switch (key) {
    case MPI_TAG_UB: case MPI_IO: case MPI_HOST: case MPI_WTIME_IS_GLOBAL: case MPI_APPNUM:
    case MPI_LASTUSEDCODE: case MPI_UNIVERSE_SIZE: case MPI_WIN_DISP_UNIT: case MPI_WIN_CREATE_FLAVOR:
    case MPI_WIN_MODEL:
        return *(int *)value;
    case MPI_WIN_SIZE:
        return *(MPI_Aint *)value;
    }
    pthread_mutex_lock(&cells_mutex);
    int is_cell = tfind(value, &cells_by_address, compare_addresses) != NULL;
    pthread_mutex_unlock(&cells_mutex);
    return is_cell ? *(MPI_Aint *)value : (MPI_Aint)value;
}

/* Under MPICH's ABI, a predefined key is one more in Fortran than in C. */
static int key_in(int key) {
#ifdef MPICH_ABI
    if (key > MPI_TAG_UB && key % 2 == 0) return key - 1;
#endif
    return key;
}

/* The predefined callbacks. */

typedef void copy_procedure(MPI_Fint *, int *key, void *state, void *in, void *out, int *keep,
                            int *code);
typedef void delete_procedure(MPI_Fint *, int *key, void *value, void *state, int *code);

static void copy_nothing(MPI_Fint *object, int *key, void *state, void *in, void *out, int *keep,
                         int *code) {
    *keep = 0, *code = MPI_SUCCESS;
}

static void copy_wide(MPI_Fint *object, int *key, void *state, MPI_Aint *in, MPI_Aint *out,
                      int *keep, int *code) {
    *out = *in, *keep = 1, *code = MPI_SUCCESS;
}

void mpi_dup_fn_(MPI_Fint *object, int *key, void *state, int *in, int *out, int *keep, int *code) {
    *out = *in, *keep = 1, *code = MPI_SUCCESS;
}

static void delete_nothing(MPI_Fint *object, int *key, void *value, void *state, int *code) {
    *code = MPI_SUCCESS;
}

/* It is only a name for the lack of a function. */
void mpi_conversion_fn_null_(void) {}

#define PREDEFINED(name, function) \
    ALIAS(mpi_##name##_, function); ALIAS(__mpi_f08_callbacks_MOD_mpi_##name, function);
#define PREDEFINED_FOR(kind)                        \
    PREDEFINED(kind##_null_copy_fn, copy_nothing)   \
    PREDEFINED(kind##_dup_fn, copy_wide) PREDEFINED(kind##_null_delete_fn, delete_nothing)
PREDEFINED_FOR(comm) PREDEFINED_FOR(type) PREDEFINED_FOR(win)
PREDEFINED(null_copy_fn, copy_nothing) PREDEFINED(null_delete_fn, delete_nothing)
PREDEFINED(conversion_fn_null_c, mpi_conversion_fn_null_)
ALIAS(__mpi_f08_callbacks_MOD_mpi_conversion_fn_null, mpi_conversion_fn_null_);

static void *callback_in(void *adapt, void *procedure) {
    int is_null = procedure == mpi_conversion_fn_null_ || procedure == mpi_conversion_fn_null_c_ ||
                  procedure == __mpi_f08_callbacks_MOD_mpi_conversion_fn_null ||
                  procedure == __mpi_f08_callbacks_MOD_mpi_conversion_fn_null_c;
    return is_null ? NULL : adapted(adapt, procedure);
}

/* Adapters, each named for the type of the callback. */

#define ATTRIBUTE_ADAPTERS(kind, type, integer, copy_name, delete_name)                              \
    static int copy_name(copy_procedure *copy, type object, int key, void *state, void *in,          \
                         void **out, int *keep) {                                                    \
        integer copied = 0;                                                                          \
        int code = MPI_SUCCESS;                                                                      \
        copy(&(MPI_Fint){kind##_out(object)}, &key, &(integer){(MPI_Aint)state},                     \
             &(integer){attribute_out(key, in)}, &copied, keep, &code);                              \
        if (*keep) *out = copied == (integer)attribute_out(key, in) ? in : attribute_in(copied);     \
        return code;                                                                                 \
    }                                                                                                \
    static int delete_name(delete_procedure *delete, type object, int key, void *value, void *state) { \
        int code = MPI_SUCCESS;                                                                      \
        delete(&(MPI_Fint){kind##_out(object)}, &key, &(integer){attribute_out(key, value)},         \
               &(integer){(MPI_Aint)state}, &code);                                                  \
        return code;                                                                                 \
    }
ATTRIBUTE_ADAPTERS(Comm, MPI_Comm, int, adapt_Copy_function, adapt_Delete_function)
ATTRIBUTE_ADAPTERS(Comm, MPI_Comm, MPI_Aint, adapt_Comm_copy_attr_function,
                   adapt_Comm_delete_attr_function)
ATTRIBUTE_ADAPTERS(Datatype, MPI_Datatype, MPI_Aint, adapt_Type_copy_attr_function,
                   adapt_Type_delete_attr_function)
ATTRIBUTE_ADAPTERS(Win, MPI_Win, MPI_Aint, adapt_Win_copy_attr_function, adapt_Win_delete_attr_function)

#define HANDLER_ADAPTER(kind)                                                                \
    static void adapt_##kind##_errhandler_function(void (*handler)(MPI_Fint *, int *),       \
                                                   MPI_##kind *object, int *code) {          \
        handler(&(MPI_Fint){kind##_out(*object)}, code);                                     \
    }
HANDLER_ADAPTER(Comm) HANDLER_ADAPTER(Win) HANDLER_ADAPTER(Session) HANDLER_ADAPTER(File)

static void adapt_User_function(void (*reduce)(void *, void *, void *, MPI_Fint *), void *in,
                                void *inout, void *count, MPI_Datatype *datatype) {
    reduce(in, inout, count, &(MPI_Fint){Datatype_out(*datatype)});
}
#define adapt_User_function_c adapt_User_function

static int adapt_Grequest_query_function(void (*query)(void *, MPI_Status *, int *), void *state,
                                         MPI_Status *status) {
    int code = MPI_SUCCESS;
    query(state, status, &code);
    return code;
}

static int adapt_Grequest_cancel_function(void (*cancel)(void *, int *, int *), void *state,
                                          int is_complete) {
    int code = MPI_SUCCESS;
    cancel(state, &is_complete, &code);
    return code;
}

static int adapt_Grequest_free_function(void (*release)(void *, int *), void *state) {
    int code = MPI_SUCCESS;
    release(state, &code);
    return code;
}

#define CONVERSION_ADAPTER(name, counter)                                                               \
    static int name(void (*convert)(void *, MPI_Fint *, counter *, void *, MPI_Offset *, void *, int *), \
                    void *user, MPI_Datatype datatype, counter count, void *file, MPI_Offset at,        \
                    void *state) {                                                                      \
        int code = MPI_SUCCESS;                                                                         \
        convert(user, &(MPI_Fint){Datatype_out(datatype)}, &count, file, &at, &state, &code);           \
        return code;                                                                                    \
    }
CONVERSION_ADAPTER(adapt_Datarep_conversion_function, int)
CONVERSION_ADAPTER(adapt_Datarep_conversion_function_c, MPI_Count)

static int adapt_Datarep_extent_function(void (*measure)(MPI_Fint *, MPI_Aint *, void *, int *),
                                         MPI_Datatype datatype, MPI_Aint *extent, void *state) {
    int code = MPI_SUCCESS;
    measure(&(MPI_Fint){Datatype_out(datatype)}, extent, &state, &code);
    return code;
}

#include "fortran_sections.h"

#include "fortran_functions.h"

/* The call itself keeps the compiler from moving the buffer's accesses across it. */
void mpi_f_sync_reg_(void *buffer) {}
ALIAS(mpi_f_sync_reg_f08_, mpi_f_sync_reg_);
ALIAS(mpi_f_sync_reg_f08ts_, mpi_f_sync_reg_);

#include "fortran_removed.h"

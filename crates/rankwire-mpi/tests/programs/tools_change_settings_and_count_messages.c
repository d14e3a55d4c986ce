/* Ranks: 2 */
#include "check.h"

static MPI_T_pvar_session session;

static unsigned long long value_of(MPI_T_pvar_handle handle) {
    unsigned long long value;
    CHECK(MPI_T_pvar_read(session, handle, &value) == MPI_SUCCESS);
    return value;
}

static MPI_T_pvar_handle counter(const char *name, int class) {
    MPI_T_pvar_handle handle;
    int index, count;
    CHECK(MPI_T_pvar_get_index(name, class, &index) == MPI_SUCCESS);
    CHECK(MPI_T_pvar_handle_alloc(session, index, NULL, &handle, &count) == MPI_SUCCESS && count == 1);
    return handle;
}

static void swap_ints(int times) {
    for (int value = 0; times--;)
        MPI_Sendrecv_replace(&value, 1, MPI_INT, next, 0, previous, 0, WORLD, MPI_STATUS_IGNORE);
}

int main(void) {
    int index, count, provided;
    MPI_T_cvar_handle setting;
    char text[4096];
    CHECK(MPI_T_cvar_get_num(&count) == MPI_T_ERR_NOT_INITIALIZED);
    MPI_T_init_thread(MPI_THREAD_SINGLE, &provided);
    CHECK(MPI_T_cvar_get_index("RANKWIRE_NOTHING", &index) == MPI_T_ERR_INVALID_NAME);
    CHECK(MPI_T_cvar_get_index("RANKWIRE_TRANSPORT", &index) == MPI_SUCCESS);
    CHECK(MPI_T_cvar_handle_alloc(index, NULL, &setting, &count) == MPI_SUCCESS && count <= sizeof text);

    /* The value that is written wins over the environment's, with which MPI would not start. */
    setenv("RANKWIRE_TRANSPORT", "pigeon", 1);
    CHECK(MPI_T_cvar_read(setting, text) == MPI_SUCCESS && strcmp(text, "pigeon") == 0);
    CHECK(MPI_T_cvar_write(setting, "owl") == MPI_T_ERR_INVALID);
    CHECK(MPI_T_cvar_write(setting, "shm") == MPI_SUCCESS);
    start(MPI_THREAD_SINGLE);
    CHECK(MPI_T_cvar_write(setting, "ofi") == MPI_T_ERR_CVAR_SET_NEVER);
    CHECK(MPI_T_cvar_read(setting, text) == MPI_SUCCESS && strcmp(text, "shm") == 0);

    MPI_T_pvar_session_create(&session);
    MPI_T_pvar_handle messages = counter("ring_messages_sent", MPI_T_PVAR_CLASS_COUNTER);
    MPI_T_pvar_handle bytes = counter("ring_bytes_received", MPI_T_PVAR_CLASS_AGGREGATE);
    swap_ints(2);
    MPI_T_pvar_start(session, MPI_T_PVAR_ALL_HANDLES);
    swap_ints(5);
    MPI_T_pvar_stop(session, messages);
    swap_ints(1);
    CHECK(value_of(messages) == 5 && value_of(bytes) == 6 * sizeof(int));
    MPI_T_pvar_reset(session, bytes);
    swap_ints(1);
    MPI_Finalize();
    CHECK(value_of(bytes) == sizeof(int));

    MPI_T_pvar_session freed = session;
    MPI_T_pvar_session_free(&session);
    CHECK(MPI_T_pvar_start(freed, bytes) == MPI_T_ERR_INVALID_SESSION);
    CHECK(MPI_T_finalize() == MPI_SUCCESS && MPI_T_finalize() == MPI_T_ERR_NOT_INITIALIZED);
}

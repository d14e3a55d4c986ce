/* Ranks: 1 3 */
#include "check.h"
#include <sys/wait.h>
#include <unistd.h>

static int handled;

static void count_error(MPI_Session *session, int *code, ...) { handled++; }

static void use_a_session(void) {
    MPI_Session session;
    MPI_Errhandler handler;
    MPI_Group group;
    MPI_Comm comm;
    MPI_Info info;
    char text[64], room[1024];
    int count, found, heard, len = sizeof text, before = handled;
    void *detached;
    MPI_Session_create_errhandler(count_error, &handler);
    CHECK(MPI_Session_init(MPI_INFO_NULL, handler, &session) == MPI_SUCCESS);
    MPI_Errhandler_free(&handler);
    CHECK(class_of(MPI_Group_from_session_pset(session, "none", &group)) == MPI_ERR_ARG);
    CHECK(handled == before + 1);

    MPI_Session_get_num_psets(session, MPI_INFO_NULL, &count);
    MPI_Session_get_nth_pset(session, MPI_INFO_NULL, 0, &len, text);
    CHECK(count == 2 && strcmp(text, "mpi://WORLD") == 0 && len == 12);
    MPI_Group_from_session_pset(session, text, &group);
    MPI_Comm_create_from_group(group, "test", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &comm);
    MPI_Comm_rank(comm, &rank);
    MPI_Comm_size(comm, &size);
    MPI_Session_get_pset_info(session, text, &info);
    MPI_Info_get_string(info, "mpi_size", &len, text, &found);
    CHECK(found && atoi(text) == size);

    MPI_Session_attach_buffer(session, room, sizeof room);
    MPI_Bsend(&rank, 1, MPI_INT, (rank + 1) % size, 0, comm);
    MPI_Recv(&heard, 1, MPI_INT, MPI_ANY_SOURCE, 0, comm, MPI_STATUS_IGNORE);
    MPI_Session_detach_buffer(session, &detached, &len);
    CHECK((heard + 1) % size == rank && detached == room);
    MPI_Info_free(&info);
    MPI_Group_free(&group);
    MPI_Comm_free(&comm);
    CHECK(MPI_Session_finalize(&session) == MPI_SUCCESS && session == MPI_SESSION_NULL);
}

int main(void) {
    int flag, status;
    use_a_session();
    use_a_session();
    CHECK(MPI_Initialized(&flag) == MPI_SUCCESS && !flag);
    start(MPI_THREAD_FUNNELED);
    use_a_session();
    MPI_Finalize();
    CHECK(MPI_Finalized(&flag) == MPI_SUCCESS && flag);

    /* A child's exit leaves the rank in its job. */
    if (fork() == 0) exit(0);
    CHECK(wait(&status) > 0 && status == 0);
    use_a_session();
}

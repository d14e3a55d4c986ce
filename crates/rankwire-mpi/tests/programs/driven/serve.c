/* `serve` accepts three clients in turn. `serve HOW` is a client, and ends in that way:
 * `dies` while it is connected, `leaves` by dying after it has disconnected, or `finalizes`.
 * `serve orphan` spawns a job that dies after it has disconnected. */
#include <signal.h>
#include <unistd.h>

#include "../check.h"

static const char *NAME = "../a server";

static void serve(void) {
    char port[MPI_MAX_PORT_NAME];
    if (!rank) MPI_Open_port(MPI_INFO_NULL, port), MPI_Publish_name(NAME, MPI_INFO_NULL, port);
    for (int client = 0; client < 3; client++) {
        MPI_Comm inter;
        MPI_Comm_accept(port, MPI_INFO_NULL, 0, WORLD, &inter);
        MPI_Comm_set_errhandler(inter, MPI_ERRORS_RETURN);
        CHECK(!MPI_Send(&rank, 1, MPI_INT, 0, 0, inter));
        int code = MPI_Recv(NULL, 0, MPI_INT, MPI_ANY_SOURCE, 0, inter, MPI_STATUS_IGNORE);
        CHECK(class_of(code) == (client ? MPI_SUCCESS : MPI_ERR_PROC_ABORTED));
        CHECK(class_of(MPI_Comm_disconnect(&inter)) == class_of(code) && inter == MPI_COMM_NULL);
    }
    MPI_Barrier(WORLD);
    puts("served");
}

static void visit(const char *how) {
    char port[MPI_MAX_PORT_NAME];
    MPI_Comm inter;
    int servers, heard;
    MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
    while (MPI_Lookup_name(NAME, MPI_INFO_NULL, port)) usleep(10000);
    MPI_Comm_connect(port, MPI_INFO_NULL, 0, WORLD, &inter);
    MPI_Comm_remote_size(inter, &servers);
    for (int server = 0; server < servers && !rank; server++) {
        MPI_Recv(&heard, 1, MPI_INT, server, 0, inter, MPI_STATUS_IGNORE);
        CHECK(heard == server);
    }
    if (!rank && !strcmp(how, "dies")) raise(SIGKILL);
    for (int server = 0; server < servers && !rank; server++) MPI_Send(NULL, 0, MPI_INT, server, 0, inter);
    MPI_Comm_disconnect(&inter);
    if (!strcmp(how, "leaves")) raise(SIGKILL);
}

static void orphan(char **argv) {
    MPI_Comm other;
    MPI_Comm_get_parent(&other);
    int is_child = other != MPI_COMM_NULL;
    if (!is_child) MPI_Comm_spawn(argv[0], argv + 1, 1, MPI_INFO_NULL, 0, WORLD, &other, MPI_ERRCODES_IGNORE);
    MPI_Comm_disconnect(&other);
    if (is_child) usleep(300000), puts("late"), exit(3);
}

int main(int argc, char **argv) {
    start(MPI_THREAD_SINGLE);
    if (argc == 1) serve();
    else if (!strcmp(argv[1], "orphan")) orphan(argv);
    else visit(argv[1]);
    return MPI_Finalize();
}

/* Ranks: 2 */
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "check.h"

static void greet(MPI_Comm inter) {
    int theirs;
    MPI_Allreduce(&rank, &theirs, 1, MPI_INT, MPI_SUM, inter);
    CHECK(theirs == 1 - rank);
    MPI_Comm_disconnect(&inter);
}

int main(void) {
    char port[MPI_MAX_PORT_NAME];
    MPI_Comm inter;
    MPI_Info hints;
    start(MPI_THREAD_SINGLE);
    MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    if (!rank) CHECK(!MPI_Open_port(MPI_INFO_NULL, port) && !MPI_Publish_name("a name", MPI_INFO_NULL, port));
    MPI_Barrier(WORLD);
    CHECK(class_of(MPI_Publish_name("a name", MPI_INFO_NULL, "other")) == MPI_ERR_SERVICE);
    CHECK(class_of(MPI_Unpublish_name("a name", MPI_INFO_NULL, "other")) == MPI_ERR_SERVICE);
    CHECK(class_of(MPI_Lookup_name("another", MPI_INFO_NULL, port)) == MPI_ERR_NAME);
    CHECK(!MPI_Lookup_name("a name", MPI_INFO_NULL, port));

    /* A caller that has given up is not accepted afterwards. */
    MPI_Info_create(&hints);
    MPI_Info_set(hints, "timeout", "0.05");
    CHECK(class_of(MPI_Comm_connect(port, hints, 1, WORLD, &inter)) == MPI_ERR_PORT);
    CHECK(class_of(MPI_Comm_accept(port, hints, 1, WORLD, &inter)) == MPI_ERR_PORT);
    CHECK(!(rank ? MPI_Comm_connect : MPI_Comm_accept)(port, MPI_INFO_NULL, 0, MPI_COMM_SELF, &inter));
    greet(inter);
    if (!rank) CHECK(!MPI_Unpublish_name("a name", MPI_INFO_NULL, port) && !MPI_Close_port(port));
    CHECK(class_of(MPI_Comm_connect(port, MPI_INFO_NULL, 0, WORLD, &inter)) == MPI_ERR_PORT);

    struct sockaddr_un address = {AF_UNIX};
    int end = socket(AF_UNIX, SOCK_STREAM, 0), process = getpid();
    MPI_Bcast(&process, 1, MPI_INT, 0, WORLD);
    sprintf(address.sun_path + 1, "rankwire-join-%d", process);
    if (!rank) CHECK(!bind(end, (struct sockaddr *)&address, sizeof address) && !listen(end, 1));
    MPI_Barrier(WORLD);
    if (rank) CHECK(!connect(end, (struct sockaddr *)&address, sizeof address));
    else end = accept(end, NULL, NULL);
    CHECK(!MPI_Comm_join(end, &inter));
    greet(inter);
    /* The socket is left as it was. */
    CHECK(write(end, "x", 1) == 1 && read(end, port, sizeof port) == 1 && port[0] == 'x');
    return MPI_Finalize();
}

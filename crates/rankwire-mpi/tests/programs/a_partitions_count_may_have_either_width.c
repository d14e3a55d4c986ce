/* Ranks: 1 */
#include "check.h"
#include <sys/mman.h>

/* How a program that was built with an MPI_Count in the header makes the call. */
typedef int Wide(const void *, int, MPI_Count, MPI_Datatype, int, int, MPI_Comm, MPI_Info, MPI_Request *);

static int (*const narrow)(const void *, int, int, MPI_Datatype, int, int, MPI_Comm, MPI_Info, MPI_Request *) = MPI_Psend_init;

/* Sends two partitions with this in the count's register, and gives the bytes that arrive. */
static MPI_Count bytes_sent(Wide *init, const char *from, MPI_Count count) {
    char room[6];
    MPI_Request requests[2];
    MPI_Status statuses[2];
    MPI_Count bytes;
    CHECK(init(from, 2, count, MPI_CHAR, 0, 0, WORLD, MPI_INFO_NULL, requests) == MPI_SUCCESS);
    MPI_Precv_init_c(room, 2, 3, MPI_CHAR, 0, 0, WORLD, MPI_INFO_NULL, requests + 1);
    MPI_Startall(2, requests);
    MPI_Pready_range(0, 1, requests[0]);
    int code = MPI_Waitall(2, requests, statuses);
    MPI_Get_count_c(statuses + 1, MPI_CHAR, &bytes);
    MPI_Request_free(requests), MPI_Request_free(requests + 1);
    return code == MPI_SUCCESS ? bytes : -1;
}

int main(void) {
    start(MPI_THREAD_SINGLE);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    Wide *wide = (Wide *)(void (*)(void))narrow;
    const MPI_Count huge = (1LL << 32) + 3;
    char *zeros = mmap(NULL, 2 * huge, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    CHECK(zeros != MAP_FAILED);
    CHECK(bytes_sent(wide, "abcdef", 3) == 6 && bytes_sent(MPI_Psend_init_c, "abcdef", 3) == 6);
    CHECK(bytes_sent(wide, "abcdef", huge) == 6 && bytes_sent(wide, "abcdef", 3 - (1LL << 40)) == 6);
    /* This buffer is that long, so its message is not cut to fit the receive. */
    CHECK(bytes_sent(wide, zeros, huge) == -1);
    MPI_Request request;
    CHECK(class_of(narrow("", 2, -1, MPI_CHAR, 0, 0, WORLD, MPI_INFO_NULL, &request)) == MPI_ERR_COUNT);
    return MPI_Finalize();
}

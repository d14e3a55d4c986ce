#include "file.h"
#include <sys/syscall.h>

enum { COUNT = 3000, ROUNDS = 20 };
static int writes, data[COUNT];

ssize_t pwrite64(int fd, const void *bytes, size_t len, off_t at) {
    __atomic_add_fetch(&writes, 1, __ATOMIC_RELAXED);
    return syscall(SYS_pwrite64, fd, bytes, len, at);
}

static void set_sieving(MPI_File file, const char *value) {
    MPI_Info hints;
    MPI_Info_create(&hints);
    MPI_Info_set(hints, "romio_ds_write", value);
    OK(MPI_File_set_info(file, hints));
    MPI_Info_free(&hints);
}

/* Each rank has one int of every size + 1, and nobody has the last. The first rank writes its ints
 * one by one, through a handle of its own, into the gaps that the others are sieving. */
static int write_and_check(const char *path, const char *sieving, int round) {
    MPI_File file, own;
    OK(MPI_File_open(WORLD, path, MPI_MODE_CREATE | MPI_MODE_WRONLY, MPI_INFO_NULL, &file));
    OK(MPI_File_open(MPI_COMM_SELF, path, MPI_MODE_RDWR, MPI_INFO_NULL, &own));
    set_sieving(file, sieving), set_sieving(own, sieving);
    OK(MPI_File_set_atomicity(file, round % 4 == 3));
    int period = size + 1;
    view_blocks(file, rank, 1, period);
    writes = 0;
    for (int i = 0; i < COUNT; i++) {
        data[i] = round + i * period + rank;
        MPI_Offset at = i * period * sizeof(int);
        if (rank == 0) OK(MPI_File_write_at(own, at, data + i, 1, MPI_INT, MPI_STATUS_IGNORE));
    }
    if (rank > 0) OK(MPI_File_write(file, data, COUNT, MPI_INT, MPI_STATUS_IGNORE));
    OK(MPI_File_close(&file));
    MPI_Barrier(WORLD);

    int *all = malloc(COUNT * period * sizeof *all);
    MPI_Status status;
    OK(MPI_File_read_at(own, 0, all, COUNT * period, MPI_INT, &status));
    CHECK(count_in(&status, MPI_INT) == COUNT * period - 1);
    for (int i = 0; i < COUNT * period - 1; i++) CHECK(all[i] == (i % period == size ? 0 : round + i));
    OK(MPI_File_close(&own));
    free(all);
    MPI_Barrier(WORLD);
    return writes;
}

/* Its blocks may be allocated ahead, which must not show in the file's size. */
static void a_long_write_ends_where_it_should(const char *path) {
    enum { BYTES = (1 << 20) + 3 };
    static char bytes[BYTES];
    MPI_File file;
    MPI_Offset length;
    OK(MPI_File_open(WORLD, path, NEW, MPI_INFO_NULL, &file));
    memset(bytes, rank + 1, BYTES);
    OK(MPI_File_write_at_all(file, rank * BYTES, bytes, BYTES, MPI_BYTE, MPI_STATUS_IGNORE));
    OK(MPI_File_get_size(file, &length));
    OK(MPI_File_read_at_all(file, next * BYTES, bytes, BYTES, MPI_BYTE, MPI_STATUS_IGNORE));
    CHECK(length == size * BYTES && bytes[0] == next + 1 && !memcmp(bytes, bytes + 1, BYTES - 1));
    OK(MPI_File_close(&file));
}

int main(void) {
    start(MPI_THREAD_SINGLE);
    const char *path = scratch_path();
    for (int round = 0; round < ROUNDS; round++) CHECK(write_and_check(path, " Enable", round) == (rank ? 1 : COUNT));
    CHECK(write_and_check(path, "disable", ROUNDS) == COUNT);
    a_long_write_ends_where_it_should(path);
    return MPI_Finalize();
}

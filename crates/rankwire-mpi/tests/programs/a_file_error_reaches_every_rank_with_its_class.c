#include "file.h"
#include <errno.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#define FAILS(call, class) CHECK(class_of(call) == (class))

/* These take the place of the C library's, and fail once when told to. */
static int write_error, sync_error, close_error, syncs, longest_write;

static int take(int *error) { return (errno = __atomic_exchange_n(error, 0, __ATOMIC_SEQ_CST)); }

ssize_t pwrite64(int fd, const void *bytes, size_t len, off_t at) {
    if (longest_write && len > longest_write) len = longest_write;
    return take(&write_error) ? -1 : syscall(SYS_pwrite64, fd, bytes, len, at);
}

int fsync(int fd) { return syncs++, take(&sync_error) ? -1 : syscall(SYS_fsync, fd); }

int close(int fd) { return syscall(SYS_close, fd) || take(&close_error) ? -1 : 0; }

static int data[20000], handled;

static void count_error(MPI_File *file, int *code, ...) { handled++; }

static int write_all(MPI_File file) {
    return MPI_File_write_at_all(file, 0, data, 20000, MPI_INT, MPI_STATUS_IGNORE);
}

int main(void) {
    start(MPI_THREAD_SINGLE);
    const char *path = scratch_path();
    MPI_File file, other;
    MPI_Request request;
    FAILS(MPI_File_open(WORLD, path, MPI_MODE_RDONLY, MPI_INFO_NULL, &file), MPI_ERR_NO_SUCH_FILE);
    FAILS(MPI_File_open(WORLD, "/", MPI_MODE_RDONLY, MPI_INFO_NULL, &file), MPI_ERR_BAD_FILE);
    FAILS(MPI_File_open(WORLD, path, MPI_MODE_CREATE, MPI_INFO_NULL, &file), MPI_ERR_AMODE);
    FAILS(MPI_File_open(WORLD, path, rank ? NEW : MPI_MODE_RDONLY, MPI_INFO_NULL, &file), MPI_ERR_NOT_SAME);
    FAILS(MPI_File_open(WORLD, path, rank ? NEW : 0, MPI_INFO_NULL, &file), rank ? MPI_ERR_NOT_SAME : MPI_ERR_AMODE);
    FAILS(MPI_File_delete(path, MPI_INFO_NULL), MPI_ERR_NO_SUCH_FILE);
    FAILS(MPI_File_sync(MPI_FILE_NULL), MPI_ERR_FILE);

    file = open_small("/dev/full", MPI_MODE_WRONLY);
    view_blocks(file, rank, 1, size);
    FAILS(write_all(file), MPI_ERR_NO_SPACE);
    OK(MPI_File_iwrite_all(file, data, 9, MPI_INT, &request));
    FAILS(MPI_Wait(&request, MPI_STATUS_IGNORE), MPI_ERR_NO_SPACE);
    FAILS(MPI_File_read(file, data, 1, MPI_INT, MPI_STATUS_IGNORE), MPI_ERR_ACCESS);
    OK(MPI_File_close(&file));

    file = open_small(path, NEW);
    FAILS(MPI_File_open(WORLD, path, NEW | MPI_MODE_EXCL, MPI_INFO_NULL, &other), MPI_ERR_FILE_EXISTS);
    FAILS(MPI_File_open(WORLD, rank == 2 ? "" : path, MPI_MODE_RDONLY, MPI_INFO_NULL, &other), MPI_ERR_NO_SUCH_FILE);
    view_blocks(file, rank, 1, size);
    write_error = rank == 1 ? EDQUOT : 0;
    FAILS(write_all(file), MPI_ERR_QUOTA);

    /* The write that reaches this limit is short, and only the next one fails. */
    struct rlimit old, low;
    getrlimit(RLIMIT_FSIZE, &old);
    low = (struct rlimit){sizeof data * size - 10, old.rlim_max};
    signal(SIGXFSZ, SIG_IGN);
    setrlimit(RLIMIT_FSIZE, &low);
    FAILS(write_all(file), MPI_ERR_IO);
    setrlimit(RLIMIT_FSIZE, &old);

    /* One rank's bad argument keeps no other waiting, and the file can still be used. */
    FAILS(MPI_File_write_all(file, data, rank == 2 ? -1 : 9, MPI_INT, MPI_STATUS_IGNORE), rank == 2 ? MPI_ERR_COUNT : MPI_ERR_NOT_SAME);
    FAILS(MPI_File_set_size(file, rank), MPI_ERR_NOT_SAME);
    longest_write = 1000;
    for (int i = 0; i < 20000; i++) data[i] = i * size + rank;
    OK(write_all(file));
    memset(data, 0, sizeof data);
    OK(MPI_File_read_at(file, 0, data, 20000, MPI_INT, MPI_STATUS_IGNORE));
    for (int i = 0; i < 20000; i++) CHECK(data[i] == i * size + rank);

    /* The first rank syncs the new file's folder too, and the last has written nothing itself. */
    OK(MPI_File_sync(file));
    CHECK(syncs == 2 - rank);
    OK(write_all(file));
    sync_error = rank == 1 ? EIO : 0;
    FAILS(MPI_File_sync(file), MPI_ERR_IO);
    FAILS(MPI_File_sync(file), MPI_ERR_IO);

    MPI_Errhandler handler;
    MPI_File_create_errhandler(count_error, &handler);
    OK(MPI_File_set_errhandler(file, handler) || MPI_Errhandler_free(&handler));
    close_error = rank == 2 ? ENOSPC : 0;
    FAILS(MPI_File_close(&file), MPI_ERR_NO_SPACE);
    CHECK(handled == 1 && file == MPI_FILE_NULL && access(path, F_OK) != 0);
    return MPI_Finalize();
}

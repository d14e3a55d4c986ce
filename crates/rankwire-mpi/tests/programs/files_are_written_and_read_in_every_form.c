/* Ranks: 1 4 */
#include "file.h"
#include <fcntl.h>

enum { BLOCK = 3, COUNT = 1500 * BLOCK, FORMS = 10, HOLE = -7 };
static int own[2 * COUNT], whole[5 * COUNT];

#define IN_FORM(form, verb, ...) \
    switch (form) { \
    case 0: OK(MPI_File_##verb(file, __VA_ARGS__, &status)); break; \
    case 1: OK(MPI_File_##verb##_at(file, 0, __VA_ARGS__, &status)); break; \
    case 2: OK(MPI_File_##verb##_all(file, __VA_ARGS__, &status)); break; \
    case 3: OK(MPI_File_##verb##_at_all_c(file, 0, __VA_ARGS__, &status)); break; \
    case 4: OK(MPI_File_i##verb(file, __VA_ARGS__, &request)); break; \
    case 5: OK(MPI_File_i##verb##_at(file, 0, __VA_ARGS__, &request)); break; \
    case 6: OK(MPI_File_i##verb##_all(file, __VA_ARGS__, &request)); break; \
    case 7: OK(MPI_File_i##verb##_at_all(file, 0, __VA_ARGS__, &request)); break; \
    case 8: \
        OK(MPI_File_##verb##_all_begin(file, __VA_ARGS__)); \
        OK(MPI_File_##verb##_all_end(file, own, &status)); \
        break; \
    default: \
        OK(MPI_File_##verb##_at_all_begin(file, 0, __VA_ARGS__)); \
        OK(MPI_File_##verb##_at_all_end(file, own, &status)); \
    } \
    if (request != MPI_REQUEST_NULL) OK(MPI_Wait(&request, &status))

/* The ranks' blocks alternate. With `holes`, one more in each period is nobody's. */
static void interleave(const char *path, int form, int holes, int step) {
    MPI_File file = open_small(path, NEW);
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Status status;
    MPI_Datatype item;
    int period = (size + holes) * BLOCK, total = COUNT / BLOCK * period;
    for (int i = 0; i < total; i++) whole[i] = HOLE;
    if (rank == 0) OK(MPI_File_write_at(file, 0, whole, total, MPI_INT, &status));
    MPI_Type_create_resized(MPI_INT, 0, step * sizeof(int), &item);
    MPI_Type_commit(&item);
    view_blocks(file, rank * BLOCK, BLOCK, period);
    for (int i = 0; i < COUNT; i++) own[i * step] = i / BLOCK * period + rank * BLOCK + i % BLOCK;
    IN_FORM(form, write, own, COUNT, item);
    CHECK(count_in(&status, item) == COUNT);
    MPI_Barrier(WORLD);

    int plain = open(path, O_RDONLY);
    CHECK(read(plain, whole, sizeof whole) == total * sizeof(int) && close(plain) == 0);
    for (int i = 0; i < total; i++) CHECK(whole[i] == (i % period < size * BLOCK ? i : HOLE));

    /* The read starts with the next rank's second block, and so passes the end of the file. */
    view_blocks(file, period + next * BLOCK, BLOCK, period);
    memset(own, 0, sizeof own);
    IN_FORM(form, read, own, COUNT, item);
    CHECK(count_in(&status, item) == COUNT - BLOCK);
    for (int i = 0; i < COUNT * step; i++) {
        int n = i / step, was_read = i % step == 0 && n < COUNT - BLOCK;
        CHECK(own[i] == (was_read ? (n / BLOCK + 1) * period + next * BLOCK + n % BLOCK : 0));
    }
    MPI_Offset at;
    OK(MPI_File_seek(file, -1, MPI_SEEK_END) || MPI_File_get_position(file, &at));
    CHECK(at == COUNT - BLOCK - 1);
    OK(MPI_File_get_byte_offset(file, BLOCK + 1, &at));
    CHECK(at == (2 * period + next * BLOCK + 1) * sizeof(int));
    MPI_Type_free(&item);
    OK(MPI_File_close(&file));
    CHECK(file == MPI_FILE_NULL && access(path, F_OK) != 0);
    MPI_Barrier(WORLD);
}

static void share_a_pointer(const char *path) {
    MPI_File file = open_small(path, NEW);
    MPI_Request request;
    MPI_Offset at;
    int seen[4] = {0}, first = rank * (rank + 1) / 2, ordered = size * (size + 1) / 2;
    for (int i = 0; i <= rank; i++) own[i] = first + i;
    OK(MPI_File_write_ordered(file, own, rank + 1, MPI_INT, MPI_STATUS_IGNORE));
    for (int i = 0; i < 10; i++) {
        OK(MPI_File_write_shared(file, &rank, 1, MPI_INT, MPI_STATUS_IGNORE));
        OK(MPI_File_iwrite_shared(file, &rank, 1, MPI_INT, &request));
        OK(MPI_Wait(&request, MPI_STATUS_IGNORE));
    }
    OK(MPI_File_sync(file) || MPI_File_get_position_shared(file, &at));
    CHECK(at == (ordered + 20 * size) * sizeof(int));
    OK(MPI_File_read_at(file, 0, whole, at, MPI_BYTE, MPI_STATUS_IGNORE));
    for (int i = 0; i < ordered; i++) CHECK(whole[i] == i);
    for (int i = 0; i < 20 * size; i++) CHECK(++seen[whole[ordered + i]] <= 20);
    OK(MPI_File_seek_shared(file, -at, MPI_SEEK_CUR));
    OK(MPI_File_read_ordered_begin(file, own, 1, MPI_INT));
    OK(MPI_File_read_ordered_end(file, own, MPI_STATUS_IGNORE));
    CHECK(own[0] == rank);
    OK(MPI_File_close(&file));
}

/* All ranks write the same scattered bytes, and no read may see two writes mixed. */
static void overlap_atomically(const char *path) {
    MPI_File file = open_small(path, NEW);
    OK(MPI_File_set_atomicity(file, 1));
    view_blocks(file, 0, 1, 2);
    for (int turn = 0; turn < 10; turn++) {
        for (int i = 0; i < 500; i++) own[i] = turn * size + rank;
        OK((turn % 2 ? MPI_File_write_at : MPI_File_write_at_all)(file, 0, own, 500, MPI_INT, MPI_STATUS_IGNORE));
        OK(MPI_File_read_at(file, 0, own, 500, MPI_INT, MPI_STATUS_IGNORE));
        for (int i = 0; i < 500; i++) CHECK(own[i] == own[0]);
    }
    OK(MPI_File_close(&file));
}

int main(void) {
    start(MPI_THREAD_SINGLE);
    const char *path = scratch_path();
    for (int form = 0; form < FORMS; form++)
        for (int variant = 0; variant < 4; variant++) interleave(path, form, variant % 2, 1 + variant / 2);
    share_a_pointer(path);
    overlap_atomically(path);
    return MPI_Finalize();
}

/* What the test programs for files share. */
#include "check.h"
#include <unistd.h>

#define OK(call) CHECK((call) == MPI_SUCCESS)
#define NEW (MPI_MODE_CREATE | MPI_MODE_RDWR | MPI_MODE_DELETE_ON_CLOSE)

/* The same on all ranks, and no other job's. */
static inline const char *scratch_path(void) {
    static char path[4096];
    int id = getpid();
    MPI_Bcast(&id, 1, MPI_INT, 0, WORLD);
    snprintf(path, sizeof path, "%s/rankwire-file-%d", getenv("TMPDIR") ?: "/tmp", id);
    return path;
}

/* Has several aggregators and small domains, so that little data takes many rounds. */
static inline MPI_File open_small(const char *path, int amode) {
    MPI_File file;
    MPI_Info hints;
    MPI_Info_create(&hints);
    MPI_Info_set(hints, "cb_buffer_size", "8192");
    MPI_Info_set(hints, "cb_nodes", "2");
    OK(MPI_File_open(WORLD, path, amode, hints, &file));
    MPI_Info_free(&hints);
    return file;
}

/* Shows this rank `block` ints of each `period`, from the int `first` on. */
static inline void view_blocks(MPI_File file, int first, int block, int period) {
    MPI_Datatype run, tile;
    MPI_Type_contiguous(block, MPI_INT, &run);
    MPI_Type_create_resized(run, 0, period * sizeof(int), &tile);
    MPI_Type_commit(&tile);
    OK(MPI_File_set_view(file, first * sizeof(int), MPI_INT, tile, "native", MPI_INFO_NULL));
    MPI_Type_free(&run);
    MPI_Type_free(&tile);
}

static inline int count_in(const MPI_Status *status, MPI_Datatype type) {
    int count;
    MPI_Get_count(status, type, &count);
    return count;
}

/* Ranks: 2 */
#include "file.h"

/* Keeps each long in one byte. */
static int extent(MPI_Datatype type, MPI_Aint *bytes, void *state) { return *bytes = 1, MPI_SUCCESS; }

static int narrow(void *own, MPI_Datatype type, int count, void *file, MPI_Offset at, void *state) {
    for (int i = 0; i < count; i++) ((signed char *)file)[i] = ((long *)own)[at + i];
    return *(int *)state;
}

static int widen(void *own, MPI_Datatype type, int count, void *file, MPI_Offset at, void *state) {
    for (int i = 0; i < count; i++) ((long *)own)[at + i] = ((signed char *)file)[i];
    return MPI_SUCCESS;
}

/* Each rank has one column of three rows of longs. */
static MPI_File round_trip(const char *name, const char *expected, int len) {
    MPI_File file = open_small(scratch_path(), NEW);
    MPI_Datatype column;
    MPI_Request request;
    MPI_Status status;
    MPI_Aint bytes;
    long out[3] = {rank, -1 - rank, 100 + rank}, in[4] = {9, 9, 9, 9};
    char raw[64];
    MPI_Type_create_subarray(2, (int[]){3, 2}, (int[]){3, 1}, (int[]){0, rank}, MPI_ORDER_C, MPI_LONG, &column);
    MPI_Type_commit(&column);
    OK(MPI_File_set_view(file, 0, MPI_LONG, column, name, MPI_INFO_NULL));
    OK(MPI_File_get_type_extent(file, column, &bytes));
    CHECK(bytes == len);
    OK(MPI_File_write_all(file, out, 3, MPI_LONG, &status));
    CHECK(count_in(&status, MPI_LONG) == 3);
    OK(MPI_File_iread_at_all(file, 0, in, 4, MPI_LONG, &request) || MPI_Wait(&request, &status));
    CHECK(count_in(&status, MPI_LONG) == 3 && memcmp(in, out, sizeof out) == 0 && in[3] == 9);
    OK(MPI_File_set_view(file, 0, MPI_BYTE, MPI_BYTE, "native", MPI_INFO_NULL));
    OK(MPI_File_read(file, raw, sizeof raw, MPI_BYTE, &status));
    CHECK(count_in(&status, MPI_BYTE) == len && memcmp(raw, expected, len) == 0);
    OK(MPI_File_set_view(file, 0, MPI_LONG, column, name, MPI_INFO_NULL));
    MPI_Type_free(&column);
    return file;
}

int main(void) {
    start(MPI_THREAD_SINGLE);
    MPI_File file = round_trip("external32", "\0\0\0\0\0\0\0\1\377\377\377\377\377\377\377\376\0\0\0d\0\0\0e", 24);
    CHECK(class_of(MPI_File_set_view(file, 0, MPI_INT, MPI_INT, "small", MPI_INFO_NULL)) == MPI_ERR_UNSUPPORTED_DATAREP);
    OK(MPI_File_close(&file));

    int verdict = MPI_SUCCESS;
    OK(MPI_Register_datarep("small", widen, narrow, extent, &verdict));
    CHECK(class_of(MPI_Register_datarep("small", widen, narrow, extent, NULL)) == MPI_ERR_DUP_DATAREP);
    file = round_trip("small", "\0\1\377\376de", 6);
    verdict = MPI_ERR_OTHER;
    CHECK(class_of(MPI_File_write(file, &(long){1}, 1, MPI_LONG, MPI_STATUS_IGNORE)) == MPI_ERR_CONVERSION);
    OK(MPI_File_close(&file));
    return MPI_Finalize();
}

#include "check.h"

int main(void) {
    MPIX_Stream stream, found;
    MPI_Comm comm;
    MPI_Info info;
    int sum = 1, size, flag;
    char digits[8];
    MPI_Init(NULL, NULL);
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
    CHECK(!MPIX_Stream_create(MPI_INFO_NULL, &stream));
    CHECK(!MPIX_Stream_comm_create(MPI_COMM_WORLD, stream, &comm));
    CHECK(!MPIX_Comm_get_stream(comm, 0, &found) && found == stream);
    CHECK(!MPIX_Comm_get_stream(MPI_COMM_WORLD, 0, &found) && found == MPIX_STREAM_NULL);
    MPI_Comm_size(comm, &size);
    CHECK(!MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, comm) && sum == size);
    CHECK(class_of(MPIX_Send_enqueue(&sum, 1, MPI_INT, 0, 0, comm)) == MPI_ERR_COMM);
    CHECK(!MPI_Comm_free(&comm) && !MPIX_Stream_free(&stream) && stream == MPIX_STREAM_NULL);

    MPI_Info_create(&info);
    CHECK(!MPIX_Info_set_hex(info, "value", "\x01\xfe", 2));
    MPI_Info_get_string(info, "value", &(int){sizeof digits}, digits, &flag);
    CHECK(flag && !strcmp(digits, "01fe"));
    for (const char **type = (const char *[]){"cudaStream_t", "river", NULL}; *type; type++) {
        MPI_Info_set(info, "type", *type);
        CHECK(class_of(MPIX_Stream_create(info, &stream)) == MPI_ERR_INFO_VALUE);
    }
    MPI_Info_free(&info);
    return MPI_Finalize();
}

#include "check.h"

static int deletions;

static int count_deletion(MPI_Comm comm, int key, void *value, void *state) {
    deletions++;
    return MPI_SUCCESS;
}

static int count_type_deletion(MPI_Datatype type, int key, void *value, void *state) {
    deletions++;
    return MPI_SUCCESS;
}

static int free_own_key(MPI_Comm comm, int key, void *value, void *state) {
    deletions++;
    return MPI_Comm_free_keyval(&key);
}

static void keys(void) {
    int key, kept, is_set;
    void *value;
    MPI_Comm first, second;
    MPI_Comm_dup(WORLD, &first);
    MPI_Comm_set_errhandler(first, MPI_ERRORS_RETURN);
    MPI_Comm_create_keyval(MPI_COMM_DUP_FN, count_deletion, &key, NULL);
    MPI_Comm_set_attr(first, kept = key, &kept);
    MPI_Comm_free_keyval(&key);
    CHECK(key == MPI_KEYVAL_INVALID);
    MPI_Comm_dup(first, &second);
    CHECK(MPI_Comm_delete_attr(first, kept) == MPI_SUCCESS && deletions == 1);
    CHECK(MPI_Comm_get_attr(second, kept, &value, &is_set) == MPI_SUCCESS);
    CHECK(is_set && value == &kept);
    MPI_Comm_free(&second);
    CHECK(deletions == 2);
    CHECK(class_of(MPI_Comm_get_attr(first, kept, &value, &is_set)) == MPI_ERR_KEYVAL);

    MPI_Comm_create_keyval(MPI_COMM_DUP_FN, free_own_key, &key, NULL);
    MPI_Comm_set_attr(first, key, NULL);
    MPI_Comm_dup(first, &second);
    CHECK(MPI_Comm_free(&first) == MPI_SUCCESS && MPI_Comm_free(&second) == MPI_SUCCESS);
    CHECK(deletions == 4);
}

static void attributes_of_a_type_with_two_handles(void) {
    int key, count, is_set, before = deletions;
    void *value;
    MPI_Datatype inner, outer, again;
    MPI_Type_contiguous(2, MPI_INT, &inner);
    MPI_Type_contiguous(3, inner, &outer);
    MPI_Type_create_keyval(MPI_TYPE_NULL_COPY_FN, count_type_deletion, &key, NULL);
    MPI_Type_set_attr(inner, key, &key);
    MPI_Type_get_contents(outer, 1, 0, 1, &count, NULL, &again);
    MPI_Type_free(&again);
    MPI_Type_get_attr(inner, key, &value, &is_set);
    CHECK(is_set && deletions == before);
    MPI_Type_free(&inner);
    MPI_Type_free(&outer);
    CHECK(deletions == before + 1);
}

/* As a library's operation does, it asks what the datatype is. */
static void add_ints(void *in, void *inout, int *len, MPI_Datatype *type) {
    int bytes;
    MPI_Type_size(*type, &bytes);
    for (int i = 0; i < *len * bytes / (int)sizeof(int); i++) ((int *)inout)[i] += ((int *)in)[i];
}

static void all_arguments_of_a_persistent_reduction(void) {
    int own[2] = {1, rank}, sums[2];
    MPI_Comm comm;
    MPI_Datatype pair;
    MPI_Group group;
    MPI_Info info;
    MPI_Op op;
    MPI_Request request;
    MPI_Comm_group(WORLD, &group);
    MPI_Comm_create(WORLD, group, &comm);
    MPI_Group_free(&group);
    MPI_Type_contiguous(2, MPI_INT, &pair);
    MPI_Type_commit(&pair);
    MPI_Info_create(&info);
    MPI_Op_create(add_ints, 1, &op);
    MPI_Allreduce_init(own, sums, 1, pair, op, comm, info, &request);
    MPI_Comm_group(comm, &group);
    MPI_Comm_free(&comm);
    MPI_Type_free(&pair);
    MPI_Info_free(&info);
    MPI_Op_free(&op);
    MPI_Start(&request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(sums[0] == size && sums[1] == size * (size - 1) / 2);
    MPI_Request_free(&request);
    MPI_Group_size(group, sums);
    CHECK(sums[0] == size);
    MPI_Group_free(&group);
}

int main(void) {
    start(MPI_THREAD_SINGLE);
    keys();
    attributes_of_a_type_with_two_handles();
    all_arguments_of_a_persistent_reduction();
    return MPI_Finalize();
}

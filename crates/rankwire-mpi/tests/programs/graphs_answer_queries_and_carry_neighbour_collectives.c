/* Ranks: 1 2 4 */
#include "check.h"

enum { MOST = 8, GAP = -1 };

/* Runs each family in one form or another. `answers` says which block of each source comes here. */
static void exchange(MPI_Comm comm, int degree, const int *sources, const int *answers) {
    int out[MOST], in[MOST], ones[MOST], places[MOST];
    MPI_Count large_ones[MOST];
    MPI_Aint large_places[MOST], bytes[MOST];
    MPI_Datatype types[MOST];
    for (int i = 0; i < degree; i++) {
        large_ones[i] = ones[i] = 1, large_places[i] = places[i] = i;
        bytes[i] = i * sizeof(int), types[i] = MPI_INT;
    }
    for (int call = 0; call < 8; call++) {
        MPI_Request request = MPI_REQUEST_NULL;
        int is_persistent = call == 2 || call > 5;
        if (call == 2) MPI_Neighbor_allgatherv_init_c(out, 1, MPI_INT, in, large_ones, large_places, MPI_INT, comm, MPI_INFO_NULL, &request);
        if (call == 6) MPI_Neighbor_alltoallv_init(out, ones, places, MPI_INT, in, ones, places, MPI_INT, comm, MPI_INFO_NULL, &request);
        if (call == 7) MPI_Neighbor_alltoallw_init(out, ones, bytes, types, in, ones, bytes, types, comm, MPI_INFO_NULL, &request);
        for (int round = 0; round < 2; round++) {
            for (int i = 0; i < MOST; i++) out[i] = 100 * rank + 10 * round + i, in[i] = GAP;
            if (is_persistent) MPI_Start(&request);
            if (call == 0) MPI_Neighbor_allgather(out, 1, MPI_INT, in, 1, MPI_INT, comm);
            if (call == 1) MPI_Ineighbor_allgatherv(out, 1, MPI_INT, in, ones, places, MPI_INT, comm, &request);
            if (call == 3) MPI_Ineighbor_alltoall_c(out, 1, MPI_INT, in, 1, MPI_INT, comm, &request);
            if (call == 4) MPI_Neighbor_alltoallv_c(out, large_ones, large_places, MPI_INT, in, large_ones, large_places, MPI_INT, comm);
            if (call == 5) MPI_Neighbor_alltoallw_c(out, large_ones, bytes, types, in, large_ones, bytes, types, comm);
            MPI_Wait(&request, MPI_STATUS_IGNORE);
            for (int i = 0; i < MOST; i++) {
                int is_filled = i < degree && sources[i] != MPI_PROC_NULL;
                CHECK(in[i] == (is_filled ? 100 * sources[i] + 10 * round + (call < 3 ? 0 : answers[i]) : GAP));
            }
        }
        if (is_persistent) MPI_Request_free(&request);
    }
}

/* Replaces a communicator by a duplicate of its duplicate, which must be of this kind. */
static void duplicate(MPI_Comm *comm, int wanted) {
    MPI_Comm copy;
    MPI_Request request;
    int kind;
    MPI_Comm_dup(*comm, &copy), MPI_Comm_free(comm);
    MPI_Comm_idup(copy, comm, &request), MPI_Wait(&request, MPI_STATUS_IGNORE), MPI_Comm_free(&copy);
    MPI_Topo_test(*comm, &kind);
    CHECK(kind == wanted);
}

static void grid(void) {
    MPI_Comm comm;
    MPI_Cart_create(WORLD, 3, (int[]){size, 1, 1}, (int[]){1, 0, 1}, 0, &comm);
    duplicate(&comm, MPI_CART);
    exchange(comm, 6, (int[]){previous, next, MPI_PROC_NULL, MPI_PROC_NULL, rank, rank}, (int[]){1, 0, 3, 2, 5, 4});
    int count;
    CHECK(class_of(MPI_Graph_neighbors_count(comm, 0, &count)) == MPI_ERR_TOPOLOGY);
    CHECK(class_of(MPI_Neighbor_allgather(MPI_IN_PLACE, 1, MPI_INT, &count, 0, MPI_INT, comm)) == MPI_ERR_BUFFER);
}

/* A persistent request outlives its communicator, and tells each start's error there. */
static void disagreement(void) {
    MPI_Comm ring;
    MPI_Request request;
    int out = 0, in[4], flag = 0, code;
    MPI_Cart_create(WORLD, 1, &size, (int[]){1}, 0, &ring);
    MPI_Neighbor_allgather_init(&out, 1, MPI_INT, in, 2, MPI_INT, ring, MPI_INFO_NULL, &request);
    MPI_Comm_free(&ring);
    CHECK(!MPI_Start(&request) && class_of(MPI_Wait(&request, MPI_STATUS_IGNORE)) == MPI_ERR_NOT_SAME);
    MPI_Start(&request);
    do code = MPI_Test(&request, &flag, MPI_STATUS_IGNORE); while (!flag);
    CHECK(class_of(code) == MPI_ERR_NOT_SAME && !MPI_Request_free(&request));
}

/* The first two ranks share two edges. */
static void whole(void) {
    MPI_Comm comm;
    int ends[] = {2, 4}, edges[] = {1, 1, 0, 0}, found[4] = {GAP, GAP, GAP, GAP}, nodes, count;
    CHECK(class_of(MPI_Graph_create(WORLD, size + 1, ends, edges, 0, &comm)) == MPI_ERR_ARG);
    CHECK(class_of(MPI_Graph_create(WORLD, 1, ends, edges, 0, &comm)) == MPI_ERR_RANK);
    if (size < 2) return;
    MPI_Graph_map(WORLD, 2, ends, edges, &count);
    MPI_Graph_create(WORLD, 2, ends, edges, 1, &comm);
    CHECK(count == (rank < 2 ? rank : MPI_UNDEFINED) && (comm == MPI_COMM_NULL) == (rank >= 2));
    if (rank >= 2) return;
    duplicate(&comm, MPI_GRAPH);
    MPI_Graphdims_get(comm, &nodes, &count);
    CHECK(nodes == 2 && count == 4);
    MPI_Graph_get(comm, 1, 3, &count, found);
    CHECK(count == 2 && found[1] == 1 && found[2] == 0 && found[3] == GAP);
    MPI_Graph_neighbors_count(comm, 1, &count), MPI_Graph_neighbors(comm, 1, 2, found);
    CHECK(count == 2 && found[0] == 0 && found[1] == 0);
    exchange(comm, 2, (int[]){1 - rank, 1 - rank}, (int[]){0, 1});
    MPI_Graph_create(comm, 2, (int[]){1, 1}, edges, 0, &comm);
    CHECK(class_of(MPI_Neighbor_allgather(ends, 1, MPI_INT, found, 1, MPI_INT, comm)) == MPI_ERR_TOPOLOGY);
}

static void distributed(int is_adjacent) {
    MPI_Comm comm;
    int from[] = {previous, previous}, to[] = {next, next}, weights[] = {5, 6}, found[8], ins, outs, is_weighted;
    if (is_adjacent) MPI_Dist_graph_create_adjacent(WORLD, 2, from, weights, 2, to, weights, MPI_INFO_NULL, 0, &comm);
    else MPI_Dist_graph_create(WORLD, 1, &next, (int[]){2}, (int[]){(rank + 2) % size, (rank + 2) % size}, weights, MPI_INFO_NULL, 0, &comm);
    duplicate(&comm, MPI_DIST_GRAPH);
    MPI_Dist_graph_neighbors_count(comm, &ins, &outs, &is_weighted);
    MPI_Dist_graph_neighbors(comm, 2, found, found + 2, 2, found + 4, found + 6);
    CHECK(ins == 2 && outs == 2 && is_weighted);
    int wanted[] = {previous, previous, 5, 6, next, next, 5, 6};
    CHECK(!memcmp(found, wanted, sizeof found));
    exchange(comm, 2, from, (int[]){0, 1});
    MPI_Dist_graph_create_adjacent(WORLD, 1, from, MPI_UNWEIGHTED, 2, to, MPI_UNWEIGHTED, MPI_INFO_NULL, 0, &comm);
    CHECK(class_of(MPI_Neighbor_allgather(from, 1, MPI_INT, found, 1, MPI_INT, comm)) == MPI_ERR_TOPOLOGY);
}

int main(void) {
    start(MPI_THREAD_SINGLE);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    CHECK(class_of(MPI_Neighbor_allgather(&rank, 1, MPI_INT, &next, 0, MPI_INT, WORLD)) == MPI_ERR_TOPOLOGY);
    grid(), disagreement(), whole(), distributed(0), distributed(1);
    return MPI_Finalize();
}

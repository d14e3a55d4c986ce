/* Ranks: 1 */
#include <dirent.h>
#include <pthread.h>
#include <unistd.h>

#include "check.h"

enum { THREADS = 40 };

static int open_descriptors(void) {
    DIR *folder = opendir("/proc/self/fd");
    int count = 0;
    while (readdir(folder)) count++;
    closedir(folder);
    return count;
}

static void *receive(void *unused) {
    MPI_Recv(NULL, 0, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
    return NULL;
}

int main(void) {
    pthread_t threads[THREADS];
    start(MPI_THREAD_MULTIPLE);
    int before = open_descriptors();
    for (int i = 0; i < THREADS; i++) pthread_create(threads + i, NULL, receive, NULL);
    usleep(300000);
    for (int i = 0; i < THREADS; i++) MPI_Send(NULL, 0, MPI_INT, 0, 0, WORLD);
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    /* This thread and the library's own are still alive. */
    CHECK(open_descriptors() <= before + 2);
    return MPI_Finalize();
}

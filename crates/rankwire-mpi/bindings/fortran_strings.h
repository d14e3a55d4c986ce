/* Fortran's strings, which are padded with blanks. What these functions give is freed with free. */

/* Writes the string without its padding, and gives the place after its terminator. */
static char *trim(char *to, const char *from, int size, int trims_start) {
    while (size > 0 && from[size - 1] == ' ') size--;
    while (trims_start && size > 0 && *from == ' ') from++, size--;
    memcpy(to, from, size);
    to[size] = '\0';
    return to + size + 1;
}

static char *string_in(const char *from, int size, int trims_start) {
    char *string = allocate(size + 1, 1);
    trim(string, from, size, trims_start);
    return string;
}

/* Room for any string that a call gives. What it begins with marks it as not yet written. */
static const char unwritten[] = "\1\2\3";

static char *string_room(int size) {
    return strcpy(allocate(size + MPI_MAX_LIBRARY_VERSION_STRING, 1), unwritten);
}

static void string_out(char *to, int size, const char *string) {
    if (strcmp(string, unwritten) == 0) return;
    memset(to, ' ', size);
    memcpy(to, string, strnlen(string, size));
}

/* A list of `count` strings that lie `step` strings apart needs this much, as whole pointers. */
static size_t list_room(int size, int count) {
    return count + 1 + (size_t)count * (size + 1) / sizeof(char *) + 1;
}

static char **write_list(char **list, const char *from, int size, int count, int step) {
    char *text = (char *)(list + count + 1);
    for (int i = 0; i < count; i++) list[i] = text, text = trim(text,
            from + (size_t)i * step * size, size, 1);
    return list;
}

static char **strings_in(const char *from, int size, int count, int step) {
    if (count < 0) count = 0;
    return write_list(allocate(list_room(size, count), sizeof(char *)), from, size, count, step);
}

/* A program's arguments end with a blank one. */
static int count_arguments(const char *from, int size, int step) {
    for (int count = 0;; count++, from += (size_t)step * size) {
        int blanks = 0;
        while (blanks < size && from[blanks] == ' ') blanks++;
        if (blanks == size) return count;
    }
}

static char **arguments_in(const char *from, int size) {
    if (from == &mpiprivc_.argv_null || from == &F08(argv_null)) return MPI_ARGV_NULL;
    return strings_in(from, size, count_arguments(from, size, 1), 1);
}

/* The first index of the array is the program's. */
static char ***argument_lists_in(const char *from, int size, int programs) {
    if (from == &mpiprivc_.argvs_null || from == &F08(argvs_null) ||
        programs < 1) return MPI_ARGVS_NULL;
    size_t room = programs;
    for (int i = 0; i < programs; i++) room += list_room(size,
            count_arguments(from + (size_t)i * size, size, programs));
    char ***lists = allocate(room, sizeof(char *)), **next = (char **)(lists + programs);
    for (int i = 0; i < programs; i++, from += size) {
        int count = count_arguments(from, size, programs);
        lists[i] = write_list(next, from, size, count, programs);
        next += list_room(size, count);
    }
    return lists;
}

/*
 * Array sections as buffers. One with gaps becomes a datatype where the call allows, and is packed
 * and unpacked by MPI otherwise. Nothing here reads it, so it may be in a GPU's memory.
 */

enum { MOST_DIMENSIONS = 15 };

/* How gfortran has passed an array of assumed rank since version 8. */
struct descriptor {
    void *base;
    size_t offset, element_size;
    int version;
    signed char rank, type;
    short attribute;
    MPI_Aint span;
    struct { MPI_Aint stride, lower, upper; } dimensions[MOST_DIMENSIONS];
};

INLINE MPI_Aint extent_of(const struct descriptor *array, int dimension) {
    return array->dimensions[dimension].upper - array->dimensions[dimension].lower + 1;
}

INLINE MPI_Aint stride_of(const struct descriptor *array, int dimension) {
    MPI_Aint size = array->element_size;
    return array->dimensions[dimension].stride * (array->span > size ? array->span : size);
}

INLINE int has_gaps(const struct descriptor *array) {
    MPI_Aint dense = array->element_size;
    int found = 0;
    for (int i = 0; i < array->rank; i++) {
        /* The last extent of an assumed-size array is -1. */
        if (extent_of(array, i) <= 0) return 0;
        found |= extent_of(array, i) > 1 && stride_of(array, i) != dense;
        dense *= extent_of(array, i);
    }
    return found && dense > 0;
}

static MPI_Count bytes_of(const struct descriptor *array) {
    MPI_Count bytes = array->element_size;
    for (int i = 0; i < array->rank; i++) bytes *= extent_of(array, i);
    return bytes;
}

/* The datatype of an array's first elements, each of which is `items` of the type `item`. */
static MPI_Datatype first_elements(const struct descriptor *array, MPI_Count elements,
                                   MPI_Count items, MPI_Datatype item) {
    /* A slice of level i spans the first i dimensions. */
    MPI_Datatype slices[MOST_DIMENSIONS], parts[MOST_DIMENSIONS], whole;
    MPI_Count in_slice[MOST_DIMENSIONS] = {1}, ones[MOST_DIMENSIONS], offsets[MOST_DIMENSIONS],
            offset = 0;
    int count = 0;
    CALL(Type_contiguous_c)(items, item, &slices[0]);
    for (int i = 1; i < array->rank; i++) {
        CALL(Type_create_hvector_c)(extent_of(array, i - 1), 1, stride_of(array, i - 1),
                                    slices[i - 1], &slices[i]);
        in_slice[i] = in_slice[i - 1] * extent_of(array, i - 1);
    }
    for (int i = array->rank - 1; i >= 0; i--) {
        MPI_Count taken = elements / in_slice[i];
        if (taken > 0) {
            ones[count] = 1, offsets[count] = offset;
            CALL(Type_create_hvector_c)(taken, 1, stride_of(array, i), slices[i], &parts[count++]);
        }
        elements %= in_slice[i], offset += taken * stride_of(array, i);
        CALL(Type_free)(&slices[i]);
    }
    if (count == 1) {
        whole = parts[0];
    } else {
        CALL(Type_create_struct_c)(count, ones, offsets, parts, &whole);
        while (count > 0) CALL(Type_free)(&parts[--count]);
    }
    CALL(Type_commit)(&whole);
    return whole;
}

struct section {
    /* It is gone once the call has returned. */
    const struct descriptor *array;
    /* Where the section starts, and what the call is given: that, or a packed copy. */
    void *base, *address;
    int has_gaps, is_written;
    MPI_Datatype datatype;
    MPI_Count packed_bytes;
};

static void pack(struct section *section) {
    CALL(Pack_c)(section->base, 1, section->datatype, section->address, section->packed_bytes,
                 &(MPI_Count){0}, MPI_COMM_SELF);
}

static void unpack(struct section *section) {
    if (!section->is_written) return;
    CALL(Unpack_c)(section->address, section->packed_bytes, &(MPI_Count){0}, section->base, 1,
                   section->datatype, MPI_COMM_SELF);
}

static void close_gapped(struct section *section) {
    if (section->address != section->base) unpack(section), free(section->address);
    CALL(Type_free)(&section->datatype);
}

INLINE void close_section(struct section *section) {
    if (section->datatype != MPI_DATATYPE_NULL) close_gapped(section);
}

/* Makes NAME_s. */
#define SECTION(name) \
    __attribute__((cleanup(close_section))) struct section name##_s = {name, name->base, name->base, has_gaps(name), 0, MPI_DATATYPE_NULL}

/* Gives a section the datatype of `count` items, if whole elements of it consist of such. */
static int describe(struct section *section, MPI_Count count, MPI_Datatype item) {
    MPI_Count lb, extent, true_lb, size, element = section->array->element_size;
    /* The call then touches nothing, or refuses its arguments. */
    if (count <= 0 || CALL(Type_size_c)(item, &size) != MPI_SUCCESS ||
        size == 0) return section->has_gaps = 0;
    CALL(Type_get_true_extent_c)(item, &true_lb, &extent);
    if (true_lb != 0 || extent > element) return 0;
    MPI_Count true_extent = extent;
    CALL(Type_get_extent_c)(item, &lb, &extent);
    if (extent < true_extent || element % extent != 0 ||
        count > bytes_of(section->array) / extent || count * extent % element != 0) return 0;
    section->datatype = first_elements(section->array, count * extent / element, element / extent,
                                       item);
    section->has_gaps = 0;
    return 1;
}

/* Points the arguments `count` and `item` at one of that datatype instead. */
#define DESCRIBE(name, counter, count, item)                                        \
    counter name##_one = 1;                                                         \
    MPI_Fint name##_datatype;                                                       \
    if (name##_s.has_gaps && describe(&name##_s, *count, Datatype_in(*item)))       \
        name##_datatype = Datatype_out(name##_s.datatype), count = &name##_one, item = &name##_datatype

static void pack_section(struct section *section, int is_written) {
    const struct descriptor *array = section->array;
    MPI_Count bytes = bytes_of(array);
    section->datatype = first_elements(array, bytes / array->element_size, array->element_size,
                                       MPI_BYTE);
    section->address = allocate(bytes, 1), section->packed_bytes = bytes;
    section->is_written = is_written;
    pack(section);
}

/* Says whether the call can go ahead. A packed copy lasts until it returns, or as below. */
INLINE int make_dense(struct section *section, int is_used_later, int is_written) {
    if (section->has_gaps && !is_used_later) pack_section(section, is_written);
    return !section->has_gaps || !is_used_later;
}

/* See src/request/staging.rs. */
struct staging {
    struct section *section;
    void (*pack)(struct section *), (*unpack)(struct section *), (*free)(struct section *);
};
int rankwire_stage_section(MPI_Fint *request, struct staging staging);

static void free_staged(struct section *section) {
    section->is_written = 0;
    close_gapped(section), free(section);
}

/* Leaves a packed copy to the request of a collective that has been made. */
INLINE void leave_to_request(struct section *section, MPI_Fint *request, MPI_Fint *code) {
    if (section->address == section->base || *code != MPI_SUCCESS) return;
    struct section *kept = memcpy(allocate(1, sizeof *section), section, sizeof *section);
    section->datatype = MPI_DATATYPE_NULL;
    if (rankwire_stage_section(request, (struct staging){kept, pack, unpack, free_staged})) *code = MPI_ERR_OTHER;
}

static void refuse_section(MPI_Comm comm, MPI_Fint *ierror) {
    int code = refuse(comm, "this call goes on using its buffer after it returns, and cannot do so with this "
                            "array section, which has gaps; pass a contiguous array, or use the blocking call");
    if (ierror) *ierror = code;
}

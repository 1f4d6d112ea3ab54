/* Copy a tensor out of the file, which is little-endian like the machines that engines run on.
 * Its elements are counted by `rank` nested loops, and `strides` are in bytes. */
static inline char *copy_tensor(char *to, const unsigned char *from, size_t size, int rank,
                                const long *dims, const long *strides) {
    if (rank == 0) return (char *)memcpy(to, from, size) + size;
    for (long n = 0; n < dims[0]; n++)
        to = copy_tensor(to, from + n * strides[0], size, rank - 1, dims + 1, strides + 1);
    return to;
}

static inline int read_bytes(FILE *file, unsigned char *to, size_t count) {
    return fread(to, 1, count, file) == count;
}

/* "COMPRESSED_LEB128", a count of bytes, and then seven bits to a byte, the lowest first. */
static inline int read_compressed(FILE *file, unsigned char *to, size_t count, size_t size) {
    unsigned char head[21];
    if (!read_bytes(file, head, 21) || memcmp(head, "COMPRESSED_LEB128", 17)) return 0;
    for (size_t n = 0; n < count; n++) {
        uint64_t value = 0;
        int shift = 0, byte;
        do {
            if ((byte = fgetc(file)) == EOF || shift > 28) return 0;
            value |= (uint64_t)(byte & 127) << shift;
            shift += 7;
        } while (byte & 128);
        if (byte & 64) value |= ~(uint64_t)0 << shift;
        memcpy(to + n * size, &value, size);
    }
    return 1;
}

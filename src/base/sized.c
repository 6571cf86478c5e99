#include "base/sized.h"

spw_status sized_read(void *ours, size_t our_size, const void *theirs, spw_error *err) {
    memset(ours, 0, our_size);
    if (!theirs)
        return SPW_OK;
    size_t size = *(const size_t *)theirs;
    if (size < sizeof size || size > 4 * KIB)
        return FAIL(err, SPW_INVALID, "set the struct's size field to its sizeof");
    for (size_t at = our_size; at < size; at++)
        if (((const uint8_t *)theirs)[at])
            return FAIL(err, SPW_INVALID, "an option needs a newer Sparrow than %s", spw_release());
    memcpy(ours, theirs, min_u64(size, our_size));
    return SPW_OK;
}

void sized_write(void *theirs, const void *ours, size_t our_size) {
    size_t size = theirs ? min_u64(*(size_t *)theirs, our_size) : 0;
    if (size > sizeof size)
        memcpy((char *)theirs + sizeof size, (const char *)ours + sizeof size, size - sizeof size);
}

const char *spw_release(void) {
    return SPARROW_RELEASE;
}

#include "base/shared_memory.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

static spw_status map_new_file(shared_memory *s, spw_error *err) {
    s->fd = memfd_create("sparrow-weights", MFD_CLOEXEC);
    if (s->fd >= 0 && ftruncate(s->fd, (off_t)s->size) == 0)
        s->start = mmap(NULL, s->size, PROT_READ | PROT_WRITE, MAP_SHARED, s->fd, 0);
    if (s->start == MAP_FAILED)
        return FAIL_ERRNO(err, SPW_NO_MEMORY, "cannot get shared memory for the weights");
    madvise(s->start, s->size, MADV_HUGEPAGE);
    return SPW_OK;
}

spw_status shared_memory_create(uint64_t size, shared_memory **out, spw_error *err) {
    shared_memory *s = malloc(sizeof *s);
    if (!s)
        return FAIL_MEMORY(err);
    *s = (shared_memory){.start = MAP_FAILED, .size = max_u64(size, 1), .users = 1};
    spw_status status = map_new_file(s, err);
    if (status == SPW_OK)
        *out = s;
    else
        shared_memory_release(s, 0, 0);
    return status;
}

void shared_memory_release(shared_memory *s, uint64_t offset, uint64_t size) {
    if (!s)
        return;
    if (size)
        fallocate(s->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)offset, (off_t)size);
    if (--s->users)
        return;
    if (s->start != MAP_FAILED)
        munmap(s->start, s->size);
    if (s->fd >= 0)
        close(s->fd);
    free(s);
}

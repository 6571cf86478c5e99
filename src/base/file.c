#include "base/file.h"

#include "base/thread.h"

#include "base/text.h"
#include <assert.h>

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

static spw_status adopt(file *f, int fd, const char *path, spw_error *err) {
    *f = (file){.path = strdup(path), .fd = fd};
    if (f->path)
        return SPW_OK;
    close(fd);
    return FAIL_MEMORY(err);
}

static spw_status adopt_regular(file *f, int fd, const char *path, spw_error *err) {
    if (fd < 0)
        return FAIL_ERRNO(err, SPW_IO, "cannot open %s", path);
    struct stat info;
    if (fstat(fd, &info) != 0 || !S_ISREG(info.st_mode)) {
        close(fd);
        return FAIL(err, SPW_IO, "%s is not a regular file", path);
    }
    TRY(adopt(f, fd, path, err));
    f->size = (uint64_t)info.st_size;
    return SPW_OK;
}

spw_status file_open(file *f, const char *path, spw_error *err) {
    assert(blocking_is_allowed());
    /* O_NONBLOCK keeps a named pipe from hanging the open. */
    return adopt_regular(f, open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK), path, err);
}

spw_status file_reopen(file *f, const char *path, spw_error *err) {
    assert(blocking_is_allowed());
    return adopt_regular(f, open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666), path, err);
}

spw_status file_share(file *out, const file *f, spw_error *err) {
    return adopt_regular(out, fcntl(f->fd, F_DUPFD_CLOEXEC, 0), f->path, err);
}

spw_status file_create(file *f, const char *path, unsigned mode, spw_error *err) {
    assert(blocking_is_allowed());
    int fd = open(path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, mode);
    if (fd < 0)
        return FAIL_ERRNO(err, SPW_IO, "cannot create %s", path);
    return adopt(f, fd, path, err);
}

spw_status file_create_scratch(file *f, const char *folder, spw_error *err) {
    assert(blocking_is_allowed());
    if (!folder)
        folder = getenv("TMPDIR");
    if (!folder || !*folder)
        folder = "/var/tmp"; /* /tmp is often RAM, which a scratch file is meant to spare */
    char path[PATH_MAX];
    TRY(path_join(path, folder, ".sparrow-scratch-XXXXXX", err));
    int fd = mkostemp(path, O_CLOEXEC);
    if (fd < 0)
        return FAIL_ERRNO(err, SPW_IO, "cannot create a scratch file in %s", folder);
    unlink(path);
    return adopt(f, fd, path, err);
}

spw_status file_read(const file *f, uint64_t offset, void *out, size_t size, spw_error *err) {
    assert(blocking_is_allowed());
    for (size_t done = 0; done < size;) {
        ssize_t got = pread(f->fd, (char *)out + done, size - done, (off_t)(offset + done));
        if (got == 0)
            return FAIL(err, SPW_IO, "%s became shorter while it was being read", f->path);
        if (got < 0 && errno != EINTR)
            return FAIL_ERRNO(err, SPW_IO, "cannot read %s", f->path);
        done += got > 0 ? (size_t)got : 0;
    }
    return SPW_OK;
}

spw_status file_write(const file *f, uint64_t offset, const void *data, size_t size,
                      spw_error *err) {
    assert(blocking_is_allowed());
    for (size_t done = 0; done < size;) {
        ssize_t put = pwrite(f->fd, (const char *)data + done, size - done, (off_t)(offset + done));
        if (put < 0 && errno != EINTR)
            return FAIL_ERRNO(err, SPW_IO, "cannot write %s", f->path);
        done += put > 0 ? (size_t)put : 0;
    }
    return SPW_OK;
}

spw_status file_append(file *f, const void *data, size_t size, spw_error *err) {
    TRY(file_write(f, f->size, data, size, err));
    f->size += size;
    return SPW_OK;
}

spw_status file_truncate(const file *f, uint64_t size, spw_error *err) {
    assert(blocking_is_allowed());
    if (ftruncate(f->fd, (off_t)size) != 0)
        return FAIL_ERRNO(err, SPW_IO, "cannot write %s", f->path);
    return SPW_OK;
}

void file_discard_start(const file *f, uint64_t size) {
    fallocate(f->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, (off_t)size);
}

spw_status file_sync(const file *f, spw_error *err) {
    assert(blocking_is_allowed());
    return fsync(f->fd) == 0 ? SPW_OK : FAIL_ERRNO(err, SPW_IO, "cannot write %s", f->path);
}

void file_close(file *f) {
    assert(!f->path || blocking_is_allowed());
    if (f->path)
        close(f->fd);
    free(f->path);
    *f = (file){0};
}

static spw_status load_opened(const file *f, uint64_t limit, buffer *out, spw_error *err) {
    if (f->size > limit)
        return FAIL(err, SPW_FORMAT, "%s has %" PRIu64 " bytes, above the limit of %" PRIu64,
                    f->path, f->size, limit);
    void *room = buffer_extend(out, f->size);
    return room ? file_read(f, 0, room, f->size, err) : FAIL_MEMORY(err);
}

uint64_t open_file_limit(void) {
    struct rlimit limit;
    return getrlimit(RLIMIT_NOFILE, &limit) == 0 ? min_u64(limit.rlim_cur, INT_MAX) : INT_MAX;
}

spw_status file_load(const char *path, uint64_t limit, buffer *out, spw_error *err) {
    file f;
    TRY(file_open(&f, path, err));
    spw_status status = load_opened(&f, limit, out, err);
    file_close(&f);
    return status;
}

spw_status file_save(const char *path, slice contents, unsigned mode, spw_error *err) {
    file f;
    TRY(file_create(&f, path, mode, err));
    spw_status status = file_append(&f, contents.data, contents.size, err);
    if (status == SPW_OK)
        status = file_sync(&f, err);
    file_close(&f);
    return status;
}

spw_status path_join(char out[PATH_MAX], const char *folder, const char *name, spw_error *err) {
    size_t length = strlen(folder);
    const char *separator = length && folder[length - 1] != '/' ? "/" : "";
    if (snprintf(out, PATH_MAX, "%s%s%s", folder, separator, name) >= PATH_MAX)
        return FAIL(err, SPW_INVALID, "the path %s/%s is too long", folder, name);
    return SPW_OK;
}

bool path_exists(const char *path) {
    struct stat info;
    return lstat(path, &info) == 0;
}

bool path_is_folder(const char *path) {
    struct stat info;
    return stat(path, &info) == 0 && S_ISDIR(info.st_mode);
}

bool path_same_file(const char *a, const char *b) {
    struct stat first, second;
    return stat(a, &first) == 0 && stat(b, &second) == 0 && first.st_dev == second.st_dev &&
           first.st_ino == second.st_ino;
}

static int remove_entry(const char *path, const struct stat *info, int kind, struct FTW *walk) {
    (void)info, (void)kind, (void)walk;
    remove(path);
    return 0;
}

void path_remove(const char *path) {
    assert(blocking_is_allowed());
    nftw(path, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

spw_status folder_create(const char *path, unsigned mode, spw_error *err) {
    char partial[PATH_MAX];
    if (!*path)
        return FAIL(err, SPW_INVALID, "the folder's path is empty");
    TRY(path_join(partial, path, "", err));
    for (char *slash = strchr(partial + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        if (!path_is_folder(partial) && mkdir(partial, slash[1] ? 0777 : mode) != 0 &&
            errno != EEXIST)
            return FAIL_ERRNO(err, SPW_IO, "cannot create the folder %s", partial);
        *slash = '/';
    }
    return path_is_folder(path) ? SPW_OK : FAIL(err, SPW_IO, "%s is not a folder", path);
}

/* Cuts off the last level. False if that leaves nothing. */
static bool path_go_up(char *path) {
    size_t length = strlen(path);
    while (length && path[length - 1] == '/')
        length--;
    while (length && path[length - 1] != '/')
        length--;
    path[length] = '\0';
    return length > 0;
}

size_t folder_count_missing(const char *path) {
    char partial[PATH_MAX];
    if (path_join(partial, path, "", NULL) != SPW_OK)
        return 0;
    size_t missing = 0;
    for (struct stat found; lstat(partial, &found) != 0 && errno == ENOENT;) {
        /* "new/../old" does not resolve while "new" is missing, though "old" may well exist. */
        if (text_ends_with(partial, "/../"))
            return 0;
        missing++;
        if (!path_go_up(partial))
            break;
    }
    return missing;
}

void folder_remove_empty(const char *path, size_t levels) {
    char partial[PATH_MAX];
    for (bool more = path_join(partial, path, "", NULL) == SPW_OK; more && levels--;) {
        rmdir(partial);
        more = path_go_up(partial);
    }
}

static spw_status folder_open(file *f, const char *path, spw_error *err) {
    int fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd < 0)
        return FAIL_ERRNO(err, SPW_IO, "cannot open the folder %s", path);
    return adopt(f, fd, path, err);
}

spw_status folder_sync(const char *path, spw_error *err) {
    assert(blocking_is_allowed());
    file folder;
    TRY(folder_open(&folder, path, err));
    /* Some network and FUSE file systems cannot sync a folder, and say so with EINVAL. */
    spw_status status = fsync(folder.fd) == 0 || errno == EINVAL
                            ? SPW_OK
                            : FAIL_ERRNO(err, SPW_IO, "cannot write %s", path);
    file_close(&folder);
    return status;
}

static int is_child(const struct dirent *entry) {
    return strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0;
}

static int by_name(const struct dirent **a, const struct dirent **b) {
    return strcmp((*a)->d_name, (*b)->d_name);
}

spw_status folder_visit(const char *path,
                        spw_status (*visit)(void *context, const char *name, spw_error *err),
                        void *context, spw_error *err) {
    struct dirent **entries;
    int count = scandir(path, &entries, is_child, by_name);
    if (count < 0)
        return FAIL_ERRNO(err, SPW_IO, "cannot list %s", path);
    spw_status status = SPW_OK;
    for (int i = 0; i < count; i++) {
        if (status == SPW_OK)
            status = visit(context, entries[i]->d_name, err);
        free(entries[i]);
    }
    free((void *)entries);
    return status;
}

static spw_status refuse_entry(void *folder, const char *name, spw_error *err) {
    (void)name;
    return FAIL(err, SPW_INVALID, "%s exists and is not empty: choose a new folder",
                (const char *)folder);
}

spw_status folder_check_vacant(const char *path, spw_error *err) {
    if (path_is_folder(path))
        return folder_visit(path, refuse_entry, (void *)path, err);
    return path_exists(path) ? FAIL(err, SPW_INVALID, "%s exists and is not a folder", path)
                             : SPW_OK;
}

spw_status folder_lock(file *lock, const char *path, spw_error *err) {
    TRY(folder_open(lock, path, err));
    if (flock(lock->fd, LOCK_EX | LOCK_NB) == 0)
        return SPW_OK;
    spw_status status = errno == EWOULDBLOCK
                            ? FAIL(err, SPW_IO, "another Sparrow process is using %s", path)
                            : FAIL_ERRNO(err, SPW_IO, "cannot lock %s", path);
    file_close(lock);
    return status;
}

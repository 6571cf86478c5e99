#include "peer.h"

void peer_seal(workspace *work, const pair *versions, hash128 chunk_sum) {
    const manifest *next = manifest_of(&versions->next);
    spw_digest digest;
    MUST(buffer_status(&work->delta.table, &err));
    MUST(buffer_status(&work->delta.body, &err));
    MUST(header_write(&work->delta.header, next, manifest_of(&versions->base),
                      &versions->base.digest, &err));
    MUST(digest_finish(next, chunk_sum, &digest, &err));
    MUST(trailer_write(&work->delta.trailer, &digest, &err));
}

reader peer_begin_applying(const workspace *work, const replica *follower) {
    delta_header header;
    MUST(header_read(buffer_slice(&work->delta.header), &header, &err));
    manifest_free(&header.manifest);
    if (!digest_equal(&header.base, &follower->digest))
        die("a peer's delta is for another base");
    return reader_of(buffer_slice(&work->delta.table));
}

void peer_check_applied(const workspace *work, const replica *follower, hash128 chunk_sum) {
    spw_digest expected, found;
    MUST(trailer_read(buffer_slice(&work->delta.trailer), &expected, &err));
    MUST(digest_finish(manifest_of(follower), chunk_sum, &found, &err));
    if (!digest_equal(&expected, &found))
        die("a peer's result has the wrong digest");
}

void *room_in(buffer *out, size_t size) {
    /* The spare word gives even an empty tensor an address, and lets loads overhang. */
    size += sizeof(uint64_t);
    void *room = buffer_extend(out, size);
    if (!room)
        die("out of memory");
    out->size -= size;
    return room;
}

static size_t zstd_checked(size_t result) {
    if (ZSTD_isError(result))
        die("zstd: %s", ZSTD_getErrorName(result));
    return result;
}

size_t peer_compress(workspace *work, slice plain) {
    size_t bound = ZSTD_compressBound(plain.size);
    size_t size =
        zstd_checked(ZSTD_compressCCtx(work->compressor, room_in(&work->delta.body, bound), bound,
                                       plain.data, plain.size, PEER_ZSTD_LEVEL));
    work->delta.body.size += size;
    return size;
}

const uint8_t *peer_decompress(workspace *work, slice frame) {
    size_t size = zstd_checked(ZSTD_getFrameContentSize(frame.data, frame.size));
    buffer_clear(&work->plain);
    uint8_t *plain = room_in(&work->plain, size);
    zstd_checked(ZSTD_decompressDCtx(work->decompressor, plain, size, frame.data, frame.size));
    return plain;
}

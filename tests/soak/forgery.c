/* Makes a relay forge its snapshots: in turn a weight and a side file, with every checksum right.
 */
#include "codec/gradual.h"

__typeof__(gradual_open) __real_gradual_open, __wrap_gradual_open;
__typeof__(block_encode) __real_block_encode, __wrap_block_encode;

static bool forges_weights;

static void flip(side_file *f) {
    f->data[0] ^= 1;
    f->hash = hash_bytes(f->data, f->size, 0);
}

/* The writer copies the side files when it opens, so the relay's own stay sound. */
spw_status __wrap_gradual_open(const gradual_config *config, gradual_writer **out, spw_error *err) {
    side_file *f = config->replica->weights.manifest.files;
    forges_weights = !forges_weights;
    if (!forges_weights)
        flip(f);
    const spw_status status = __real_gradual_open(config, out, err);
    if (!forges_weights)
        flip(f);
    return status;
}

spw_status __wrap_block_encode(block_coder *coder, block *b, spw_encoding wanted,
                               const uint8_t *base, const uint8_t *next, range_hasher *hasher,
                               uint8_t *out, spw_error *err) {
    if (forges_weights && b->first == 0) {
        hasher->data = next = memmove(coder->next, next, block_bytes(b));
        coder->next[0] ^= 1;
    }
    return __real_block_encode(coder, b, wanted, base, next, hasher, out, err);
}

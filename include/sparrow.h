/* Sparrow: lossless weight sync and leased rollouts over ordinary internet links.
 *
 * This header runs from the simplest calls to the advanced ones: files, weight sync, jobs.
 *
 * Rules for every call:
 * - One that can fail returns an spw_status, and on failure fills `err` (which may be NULL).
 * - Zero an options struct, then set `size` to its sizeof. Zero fields mean the default.
 * - The library never prints, exits or installs a signal handler.
 */
#ifndef SPARROW_H
#define SPARROW_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define SPW_API __attribute__((visibility("default")))

/* ---- Errors ---------------------------------------------------------------------------------- */

typedef enum spw_status {
    SPW_OK = 0,
    SPW_INVALID = 1,     /* an argument is wrong: correct the call */
    SPW_NO_MEMORY = 2,   /* nothing was changed */
    SPW_IO = 3,          /* a file could not be read or written; nothing partial is left */
    SPW_FORMAT = 4,      /* input is damaged, too new, or beyond a limit */
    SPW_MISMATCH = 5,    /* weights are not the ones expected, as with a wrong base */
    SPW_UNREACHABLE = 6, /* no connection to the hub: try again later */
    SPW_DENIED = 7,      /* wrong token, role or certificate, or replaced by a newer trainer */
    SPW_TIMEOUT = 8,     /* a wait ran out: the call can be repeated */
    SPW_REFUSED = 9,     /* the hub declined this request, and the message says why */
    SPW_CANCELLED = 10   /* a progress callback asked to stop */
} spw_status;

typedef struct spw_error {
    spw_status status;
    char message[508]; /* one line that names the cause */
} spw_error;

/* The library's release, such as "0.1.0". */
SPW_API const char *spw_release(void);

/* ---- Checkpoints and deltas as files --------------------------------------------------------- */

/* The identity of a set of weights: it covers names, dtypes, shapes and contents, nothing else. */
typedef struct spw_digest {
    uint8_t bytes[16];
} spw_digest;

typedef enum spw_encoding {
    SPW_ADAPTIVE = 0, /* the smallest, block by block */
    SPW_VARINT = 1,   /* LEB128 index gaps and new values */
    SPW_DENSE = 2     /* every element, compressed, with no use of the base */
} spw_encoding;

/* Receives one line about something that did not stop the work. It may be called on any thread,
 * and must not call back into the library. */
typedef void (*spw_log_fn)(void *user, const char *line);

typedef struct spw_file_options {
    size_t size;
    uint32_t threads; /* default: one a core, up to 8 */
    spw_encoding encoding;
    spw_log_fn log;
    /* Called on the caller's thread with the bytes done and to do. Nonzero cancels the work. */
    int (*progress)(void *user, uint64_t done, uint64_t total);
    void *user;
} spw_file_options;

/* Set `size` before passing one in. */
typedef struct spw_delta_stats {
    size_t size;
    spw_digest digest; /* of the weights that the delta leads to */
    uint64_t elements;
    uint64_t changed; /* elements that differ from the base, or have none */
    uint64_t dense_bytes;
    uint64_t delta_bytes;
} spw_delta_stats;

/* A checkpoint is a .safetensors file or a Hugging Face model folder. `options` may be NULL. */
SPW_API spw_status spw_digest_checkpoint(const char *checkpoint, const spw_file_options *options,
                                         spw_digest *digest, spw_error *err);

/* Writes the delta from `base` to `next`. A NULL base makes an anchor. `stats` may be NULL. */
SPW_API spw_status spw_diff(const char *base, const char *next, const char *out,
                            const spw_file_options *options, spw_delta_stats *stats,
                            spw_error *err);

/* Applies deltas in order. `out` is a file if `base` is a file, else a new folder; `base` may be
 * NULL if the first delta is an anchor. SPW_MISMATCH means a wrong base or order. `digest` may be
 * NULL. */
SPW_API spw_status spw_apply(const char *base, const char *const *deltas, size_t delta_count,
                             const char *out, const spw_file_options *options, spw_digest *digest,
                             spw_error *err);

#ifdef __cplusplus
}
#endif

#endif

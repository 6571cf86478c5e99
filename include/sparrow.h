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
    SPW_ADAPTIVE = 0, /* whichever encoding is smallest, chosen block by block */
    SPW_VARINT = 1,   /* LEB128 index gaps and new values */
    SPW_DENSE = 2     /* every element, compressed, with no use of the base */
} spw_encoding;

/* Receives one line about something that did not stop the work. It may be called on any thread,
 * and must not call back into the library. */
typedef void (*spw_log_fn)(void *user, const char *line);

typedef struct spw_file_options {
    size_t size;
    uint32_t threads; /* default: one per core, up to 8 */
    spw_encoding encoding;
    spw_log_fn log;
    /* Called on the caller's thread with the bytes done and to do. Nonzero cancels the work. */
    int (*progress)(void *user, uint64_t done, uint64_t total);
    void *user;
} spw_file_options;

/* The caller sets `size` to the struct's sizeof. */
typedef struct spw_delta_stats {
    size_t size;
    spw_digest digest; /* of the weights that the delta leads to */
    uint64_t elements;
    uint64_t changed; /* elements that differ from the base, or that the base lacks */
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

/* ---- Weight sync ----------------------------------------------------------------------------- */

/* Publishers and followers connect and reconnect on their own threads, so opening one does not wait
 * for the hub. Later calls report a wrong token or a hub that stays unreachable, and both errors
 * are permanent. Timeouts are in milliseconds; 0 polls without waiting. */
typedef struct spw_client_options {
    size_t size;
    const char *hub;     /* a URL, or "@FILE", read again at each attempt; default: $SPARROW_HUB */
    const char *name;    /* default: the host's name */
    const char *seed;    /* a local checkpoint of some version, or of the run's base model */
    const char *scratch; /* a folder for deltas in transit; default: $TMPDIR or /var/tmp */
    spw_log_fn log;
    void *user;
    uint32_t threads;
    uint32_t streams; /* default: 8 */
    /* How long the hub may be unreachable. Default: 10 seconds until connected, then an hour. */
    uint32_t timeout_ms;
    spw_encoding encoding; /* publishers only */

    /* For a sharded publisher: this is part number `part`, from 0, of `parts` (at most 1,024). All
     * parts pass the same `session`, a nonzero random number drawn again at each start. */
    uint32_t part, parts;
    uint64_t session;

    /* Publishers only: how the hub treats their jobs. */
    uint32_t max_attempts;    /* before a job is dropped; default: 3 */
    uint32_t lease_ms;        /* the shortest lease; at least 2 seconds, default 10 seconds */
    uint32_t job_deadline_ms; /* limit on one attempt, even if it progresses; default: an hour */
    uint32_t in_flight;       /* nonzero lets actors activate a version while jobs are running */

    /* Followers only. */
    const char *region;     /* followers in one region share a relay; "auto" goes by address */
    const char *relay;      /* HOST:PORT to listen on; offers to be the region's relay */
    const char *advertise;  /* the HOST:PORT that the region dials, if it is not `relay` */
    uint32_t whole_tensors; /* nonzero if updates need no sparse patches */
    uint32_t capacity;      /* how many jobs the engine runs at once; 0 takes no jobs */
    /* Nonzero keeps the weights where an engine's other processes can map them: see spw_place. */
    uint32_t shared_weights;

    /* A publisher's jobs go only to the followers that give the same name. Default: to any. */
    const char *task;

    /* Publishers only: if it makes a run's first version, the Hugging Face repository and the
     * commit that those weights were loaded from. */
    const char *base_repository, *base_revision;
    /* Followers only: a folder that keeps the weights, so that a restart fetches only what is new.
     */
    const char *keep;
    /* Followers only: nonzero if the caller will answer spw_follower_await_base(). */
    uint32_t fetches_base;
} spw_client_options;

#define SPW_NO_VERSION (-1)

/* The caller sets `size` to the struct's sizeof. */
typedef struct spw_version {
    size_t size;
    int64_t number; /* from 0, or SPW_NO_VERSION */
    uint64_t step;  /* the trainer's own label */
    spw_digest digest, parent;
    uint64_t elements, changed, dense_bytes, delta_bytes; /* as in spw_delta_stats */
} spw_version;

typedef struct spw_tensor {
    const char *name;
    const char *dtype; /* as safetensors spells it, such as "BF16" */
    const uint64_t *shape;
    size_t rank;
} spw_tensor;

/* A config or tokenizer file. */
typedef struct spw_file {
    const char *name;
    const void *data;
    size_t size;
} spw_file;

/* A publisher makes versions and keeps a copy of the newest. A hub has one publisher at a time, so
 * a new one locks out the old once it commits a version, or submits jobs for an earlier one. Use it
 * from one thread at a time; job calls may use another.
 *
 * A sharded trainer opens one part of a publisher in each process. Every part begins each version
 * with the same tensors and options, but puts and keeps only its own ranges. The version commits
 * once all parts have ended it. If a part fails, cancels or is away for 30 seconds, the others get
 * SPW_REFUSED. Only part 0 supplies the files and submits jobs. */
typedef struct spw_publisher spw_publisher;

typedef struct spw_publish_options {
    size_t size;
    uint64_t step;
    uint32_t allow_removal; /* nonzero if the version may lack tensors that its parent has */
    /* For spw_publisher_begin(). With no files, the parent's are kept. */
    const spw_file *files;
    size_t file_count;
    /* For spw_publisher_checkpoint(), as in spw_file_options. */
    int (*progress)(void *user, uint64_t done, uint64_t total);
    void *user;
} spw_publish_options;

SPW_API spw_status spw_publisher_open(const spw_client_options *options, spw_publisher **out,
                                      spw_error *err);
/* Abandons a version that the hub has not yet acknowledged. */
SPW_API void spw_publisher_close(spw_publisher *publisher);

/* Call before each new version. Waits until the publisher has the hub's newest weights and the hub
 * has stored the last version durably, and fills `newest` unless it is NULL. SPW_REFUSED means that
 * the last version was not committed: wait again, then publish it again. */
SPW_API spw_status spw_publisher_wait(spw_publisher *publisher, uint32_t timeout_ms,
                                      spw_version *newest, spw_error *err);

/* Reads a checkpoint as the next version. Sending starts at once, and goes on after it returns. */
SPW_API spw_status spw_publisher_checkpoint(spw_publisher *publisher, const char *checkpoint,
                                            const spw_publish_options *options, spw_error *err);

/* Publishes a version from memory: begin, put every byte of every tensor once, then end. Pieces
 * hold whole elements and may come in any order. If any call fails, the version is cancelled. */
SPW_API spw_status spw_publisher_begin(spw_publisher *publisher, const spw_tensor *tensors,
                                       size_t tensor_count, const spw_publish_options *options,
                                       spw_error *err);
SPW_API spw_status spw_publisher_put(spw_publisher *publisher, const char *tensor, uint64_t offset,
                                     const void *data, size_t size, spw_error *err);
SPW_API spw_status spw_publisher_end(spw_publisher *publisher, spw_error *err);
/* Gives up a version that was begun and not ended. */
SPW_API void spw_publisher_cancel(spw_publisher *publisher);

/* A follower receives, verifies and stages versions, and keeps one copy of the newest. Take
 * updates on one thread at a time; other calls may be on others. */
typedef struct spw_follower spw_follower;

/* Either the whole tensor or a patch. An unchanged tensor is a patch of no elements. */
typedef struct spw_tensor_update {
    spw_tensor tensor;
    const void *whole; /* NULL for a patch */
    size_t bytes;      /* of the whole tensor */
    size_t count;
    const int32_t *indices; /* flat and ascending */
    const void *values;
    /* The whole tensor, even for a patch, or NULL while the next version is being decoded over it.
     * Never NULL in a preview or, once previews are in use, in an update that was not previewed. */
    const void *contents;
} spw_tensor_update;

/* Where a tensor's `contents` lie in a memory file. Another process of the same user can open that
 * as /proc/PID/fd/FD, and read the range until the update is ended. */
typedef struct spw_place {
    int fd;
    uint64_t offset;
} spw_place;

/* Takes an engine from the last update that it applied to this version. It lists every tensor. */
typedef struct spw_update {
    const spw_version *version;
    const spw_tensor_update *tensors;
    size_t tensor_count;
    const spw_file *files;
    size_t file_count;
    const spw_place *places; /* one for each tensor with `shared_weights`, and otherwise NULL */
} spw_update;

/* The caller sets `size` to the struct's sizeof. */
typedef struct spw_follower_state {
    size_t size;
    uint32_t connected;
    int64_t staged, active; /* versions, or SPW_NO_VERSION */
    uint64_t received_bytes;
} spw_follower_state;

SPW_API spw_status spw_follower_open(const spw_client_options *options, spw_follower **out,
                                     spw_error *err);
SPW_API void spw_follower_close(spw_follower *follower);

/* Fails if the follower has stopped for good. */
SPW_API spw_status spw_follower_get_state(spw_follower *follower, spw_follower_state *state,
                                          spw_error *err);

/* Waits for a version that the engine has not applied. The update stays valid, and no newer version
 * is staged, until spw_follower_end_update(). */
SPW_API spw_status spw_follower_begin_update(spw_follower *follower, uint32_t timeout_ms,
                                             const spw_update **update, spw_error *err);

/* With `applied` zero, the engine counts as holding nothing: it gets no jobs, and the next update
 * has every tensor whole. */
SPW_API void spw_follower_end_update(spw_follower *follower, int applied);

/* Shows each new version's update once, without waiting for jobs to end, so that an engine can
 * prepare for it while it generates. spw_follower_end_update() ends a preview too, and then ignores
 * `applied`. The update that is begun later may lead to a newer version. */
SPW_API spw_status spw_follower_preview_update(spw_follower *follower, uint32_t timeout_ms,
                                               const spw_update **update, spw_error *err);

/* Shows the staged version with every tensor whole, whether or not it has been applied, as for
 * loading one more copy of the model. Jobs go on. It does not wait: while a version is being
 * decoded it gives SPW_TIMEOUT. spw_follower_end_update() ends it, and ignores `applied`. */
SPW_API spw_status spw_follower_view_weights(spw_follower *follower, const spw_update **update,
                                             spw_error *err);

/* Makes updates wait for every tensor's `contents`. This lasts until the next update has been begun
 * and ended. Call it when a preview shows that the engine cannot use the patches. */
SPW_API void spw_follower_require_contents(spw_follower *follower);

/* Says that the engine is a new one, or has lost its weights: it counts as holding nothing, and
 * jobs that are running can only fail. `capacity` replaces the option. With `must_drain` nonzero,
 * updates wait for running jobs even in a run that activates in flight. No update may be open. */
SPW_API spw_status spw_follower_reset_engine(spw_follower *follower, uint32_t capacity,
                                             int must_drain, spw_error *err);

/* The model that a run began from. The caller sets `size` to the struct's sizeof. */
typedef struct spw_base {
    size_t size;
    char repository[200], revision[48]; /* OWNER/NAME at Hugging Face, and a commit's hash */
    uint64_t dense_bytes;               /* of the run's first version */
} spw_base;

/* A follower with `fetches_base` and no relay asks its caller to download the base's safetensors,
 * and then needs only one delta from the hub. This waits until it asks. SPW_REFUSED means that it
 * never will again. */
SPW_API spw_status spw_follower_await_base(spw_follower *follower, uint32_t timeout_ms,
                                           spw_base *base, spw_error *err);
/* Call it about once a second. SPW_REFUSED means that another source is quicker: stop downloading.
 */
SPW_API spw_status spw_follower_base_progress(spw_follower *follower, uint64_t bytes,
                                              uint64_t total, spw_error *err);
/* Gives the checkpoint that was downloaded, or NULL and the reason why there is none. */
SPW_API void spw_follower_end_base(spw_follower *follower, const char *checkpoint, const char *why);

/* ---- Jobs ------------------------------------------------------------------------------------ */

/* Jobs and results are opaque bytes, up to 16 MiB each. */
typedef struct spw_bytes {
    const void *data;
    size_t size;
} spw_bytes;

typedef struct spw_version_id {
    int64_t number;
    spw_digest digest;
} spw_version_id;

typedef struct spw_result {
    const char *dropped; /* why the job has no result, or NULL if it has one */
    const char *actor;
    spw_bytes payload;
    const spw_version_id *versions; /* every one that the job used, in order */
    size_t version_count;
} spw_result;

/* Adds jobs to a batch, without waiting. A new batch has a higher number than those before it. Its
 * jobs run on `min_version` or later, and wait for it if need be: that is what bounds the lag.
 * SPW_REFUSED means that too much is unreleased: 256 batches, 262,144 jobs or 1 GiB of them. */
SPW_API spw_status spw_publisher_submit(spw_publisher *publisher, uint64_t batch,
                                        int64_t min_version, const spw_bytes *jobs, size_t count,
                                        spw_error *err);

/* Waits until every job of the batch has a result or is dropped. Results are in job order, and
 * valid until the batch is changed or released. On a timeout, the message says what is missing. */
SPW_API spw_status spw_publisher_collect(spw_publisher *publisher, uint64_t batch,
                                         uint32_t timeout_ms, const spw_result **results,
                                         size_t *count, spw_error *err);

/* Copies what has come so far of the batch's first `count` jobs, without waiting. A job that is
 * not finished gets all zeros. A result is valid until it is refused or its batch is released. */
SPW_API spw_status spw_publisher_peek(spw_publisher *publisher, uint64_t batch, spw_result *results,
                                      size_t count, spw_error *err);

/* Refuses a collected result that cannot be used. That is a failed attempt: the job runs again on
 * another actor, or is dropped if it has no attempts left, and its actor is suspended. Collect the
 * batch again. A hub of the first release cannot do that, so there the job is dropped at once. */
SPW_API spw_status spw_publisher_refuse(spw_publisher *publisher, uint64_t batch, uint64_t index,
                                        const char *why, spw_error *err);

/* As spw_publisher_submit(), for a batch of single jobs: each is wanted as soon as it ends. Jobs
 * with the same nonzero number in `conversations`, which may be NULL, go to one actor where they
 * can. A hub of the first release ignores those numbers. */
SPW_API spw_status spw_publisher_submit_singly(spw_publisher *publisher, uint64_t batch,
                                               int64_t min_version, const spw_bytes *jobs,
                                               const uint64_t *conversations, size_t count,
                                               spw_error *err);

typedef struct spw_arrival {
    uint64_t batch, index;
    spw_result result; /* valid until it is refused, or its job or batch is released */
} spw_arrival;

/* Waits until a single job of any batch has a result or is dropped, and takes up to `room` of
 * them, in the order in which they came. Each comes once, and once more after each refusal. */
SPW_API spw_status spw_publisher_take_arrivals(spw_publisher *publisher, uint32_t timeout_ms,
                                               spw_arrival *arrivals, size_t room, size_t *count,
                                               spw_error *err);

/* Forgets one job, which from then on counts as dropped. That cancels it if it has not ended, and
 * frees its bytes and its result's. A hub of the first release runs it and keeps it regardless. */
SPW_API spw_status spw_publisher_release_job(spw_publisher *publisher, uint64_t batch,
                                             uint64_t index, spw_error *err);

/* The caller sets `size` to the struct's sizeof. */
typedef struct spw_job_state {
    size_t size;
    uint64_t ready_actors; /* actors that could take a job now; 0 while the hub is unreachable */
    /* The spw_client_options fields of the same names, with defaults filled in. */
    uint32_t max_attempts, job_deadline_ms;
} spw_job_state;

SPW_API void spw_publisher_get_job_state(spw_publisher *publisher, spw_job_state *state);

/* Forgets a batch, finished or not. */
SPW_API void spw_publisher_release(spw_publisher *publisher, uint64_t batch);

/* For the status: whether the trainer, once it has the batch that it collects, waits for rewards.
 */
SPW_API void spw_publisher_set_scoring(spw_publisher *publisher, int scoring);

typedef enum spw_curve {
    SPW_CURVE_REWARD,
    SPW_CURVE_EVALUATION
} spw_curve;

/* Adds a point to a curve of the status page, and drops any from that step on. */
SPW_API spw_status spw_publisher_plot(spw_publisher *publisher, spw_curve curve, int64_t step,
                                      double value, spw_error *err);

/* Asks the hub whether its URL may publish, and leaves the run as it is. `hub` and `timeout_ms` are
 * as in spw_client_options. A hub of the first release cannot tell a trainer's from an actor's. */
SPW_API spw_status spw_check_trainer_url(const char *hub, uint32_t timeout_ms, spw_error *err);

/* Valid until it is finished or failed. */
typedef struct spw_job {
    uint64_t batch, index;
    spw_bytes payload;
} spw_job;

/* Waits for a job that the active version may run. It times out early if no job is running and an
 * update is ready, so a loop of "update if there is one, then take a job" never idles. The lease is
 * renewed for as long as the process lives, up to the job's deadline. */
SPW_API spw_status spw_follower_take_job(spw_follower *follower, uint32_t timeout_ms,
                                         const spw_job **job, spw_error *err);

/* Reports the tokens made so far. SPW_REFUSED means that the lease is gone: fail the job. */
SPW_API spw_status spw_follower_progress(spw_follower *follower, const spw_job *job,
                                         uint64_t tokens, spw_error *err);

/* Both calls end the job without waiting. A result is kept and resent until the hub answers. A
 * result that cannot be sent counts as a failure of the job. */
SPW_API spw_status spw_follower_finish_job(spw_follower *follower, const spw_job *job,
                                           spw_bytes result, uint64_t tokens, spw_error *err);
SPW_API void spw_follower_fail_job(spw_follower *follower, const spw_job *job, const char *why);

/* Takes no more jobs. Those that are running can still be finished. */
SPW_API void spw_follower_drain(spw_follower *follower);

/* Waits for the hub to answer the finished jobs, then hands back all others. */
SPW_API spw_status spw_follower_leave(spw_follower *follower, uint32_t timeout_ms, spw_error *err);

#ifdef __cplusplus
}
#endif

#endif

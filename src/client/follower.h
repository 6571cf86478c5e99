/* A follower is a client, what its engine has, and the jobs that it holds. */
#pragma once

#include "client/client.h"
#include "client/leases.h"

struct spw_follower {
    client client;
    holding active; /* what the engine has */
    holding reported_active;
    int64_t reported_staged;
    int64_t report_due_at;
    bool needs_confirmation; /* the hub is told of `confirmed` in place of `active` */
    holding confirmed;
    char failure[MAX_FAILURE_TEXT + 1]; /* of the last activation, or empty */

    bool must_drain;
    bool patch_outdated; /* the patch's base is weights that the engine has lost */
    bool previewing;     /* the open update is only being looked at */
    bool needs_contents; /* the engine will read whole tensors in the next update */
    bool uses_previews;
    holding previewed;

    spw_update update;
    spw_version update_version;
    spw_tensor_update *update_tensors;
    spw_file *update_files;
    spw_place *update_places;

    lease_list leases;
};

spw_status follower_open(const spw_client_options *options, const client_extras *extras,
                         spw_follower **out, spw_error *err);

/* The weights, while an update of whole tensors is open. */
static inline const model *follower_weights(const spw_follower *f) {
    return &f->client.weights.replica.weights;
}

/* Whether it is loading or decoding weights, which can take long with no byte arriving. */
bool follower_is_busy(spw_follower *f);

/* For a caller that has more to do after it ends an update, while the next version arrives. From
 * now on, a version counts as active at the hub only once follower_confirm() has been called. */
void follower_require_confirmation(spw_follower *f);
/* Says how that work ended for the last update. `failure` is NULL if it succeeded. */
void follower_confirm(spw_follower *f, const char *failure);

/* The rest need the lock. */

/* Whether spw_follower_begin_update() would succeed at once. */
bool follower_has_update(const spw_follower *f);

/* Whether an update is open that the engine may be writing. */
static inline bool follower_is_activating(const spw_follower *f) {
    return f->client.weights.reader == READER_READING && !f->previewing;
}

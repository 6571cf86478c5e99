/* The follower's state, for its two halves: updates (follower.c) and jobs (grants.c). */
#pragma once

#include "sync/client.h"

typedef struct {
    struct lease **items; /* in the order granted */
    size_t count, capacity;
    bool joined; /* on the present connection */
    bool draining, drain_told, left;
    bool farewell_due; /* the hub is yet to confirm that it has left */
    int64_t renewed_at;
} lease_list;

struct spw_follower {
    client client;
    holding active; /* what the engine has */
    holding reported_active;
    int64_t reported_staged;
    int64_t report_due_at;

    bool must_drain;
    bool patch_outdated; /* it leads from weights that the engine has lost */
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
    return &f->client.replica.weights;
}

/* Whether it is loading or decoding weights, which can take long with no byte arriving. */
bool follower_is_busy(spw_follower *f);

/* The rest need the lock, but for grants_free(). */

/* Whether spw_follower_begin_update() would succeed at once. */
bool follower_has_update(const spw_follower *f);

/* Whether an update is open that the engine may be writing. */
static inline bool follower_is_activating(const spw_follower *f) {
    return f->client.reading && !f->previewing;
}

void grants_on_down(spw_follower *f);
spw_status grants_on_message(spw_follower *f, const message *m, spw_error *err);
void grants_settle(spw_follower *f);
/* False while a job runs that must keep to one version. */
bool grants_allow_update(const spw_follower *f);
/* Notes the engine's new weights, or that it has none, in the jobs that are running. */
void grants_note_update(spw_follower *f);
void grants_free(spw_follower *f);

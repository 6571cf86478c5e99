/* Serves the parcels that a follower receives to others in its region, as they arrive.
 * All calls need the loop's lock. */
#pragma once

#include "base/log.h"
#include "delivery/sources.h"
#include "net/listener.h"
#include "net/streams.h"

#define MAX_RELAYED 256

/* All zeros is a follower that does not relay. */
typedef struct {
    listener listener;
    const logger *log;
    uint32_t room;     /* how many streams its limit of open files lets it serve */
    int64_t fitted_at; /* when its streams were last within that */
    bool told_of_shortage;
    token token;        /* admits everyone, but only under a hub of the first release */
    bool checks_passes; /* the hub names each follower that it may serve */
    buffer passes;      /* their tokens */
    struct kept_delta {
        parcel *parcel;
        int64_t from;
    } deltas[RELAY_MOST_DELTAS + 1]; /* newest first */
    size_t delta_count;
    parcel *anchor;
    unsigned files_since_anchor;
    /* The hub has asked for a snapshot of these weights. The catch-up thread writes it. */
    parcel *snapshot;
    holding snapshot_of;
    struct relayed *peers[MAX_RELAYED];
    size_t peer_count;
} relay;

/* Sets `out` to the URL for its followers. A NULL `listen` takes a free port on every address. Call
 * relay_close() even if this fails. */
spw_status relay_open(relay *r, loop *l, const logger *log, const char *listen,
                      const char *advertise, url *out, spw_error *err);
/* Says that the hub has welcomed this follower, with these features. */
void relay_on_up(relay *r, feature_set features);
/* Serves nobody until the hub is back, since it would not hear of a revocation. */
void relay_on_down(relay *r);
/* From now on it serves only the holders of these. */
spw_status relay_take_passes(relay *r, const msg_passes *passes, spw_error *err);
/* Adds a parcel that was offered to those that it serves, and drops old ones. `held` is the version
 * that the follower has. */
void relay_keep(relay *r, parcel *p, parcel_kind kind, const spw_version *held);
/* The oldest version after which it has every delta up to `held`. */
int64_t relay_kept_from(const relay *r, int64_t held);
/* Opens a parcel for the snapshot, in `scratch`, and drops any earlier one. */
spw_status relay_take_snapshot(relay *r, const msg_snapshot *m, const char *scratch,
                               spw_error *err);
/* `lag_ms` is how much later than its followers it may hear of a parcel. */
void relay_tick(relay *r, int64_t lag_ms);
void relay_close(relay *r);

/* Gives each follower a name that no other has, since hosts that run several give all the same. It
 * also names the regions that followers leave to the hub. */
#pragma once

#include "hub/access/roster.h"

/* All zeros is a hub that has renamed nobody. */
typedef struct {
    uint64_t renamed[MAX_PEERS]; /* the ids of the latest, which keep their names on reconnecting */
    size_t count;
} follower_names;

/* Appends '#' and the start of the follower's public id to its name, if another follower has it. */
void names_make_unique(follower_names *names, const roster *r, peer *p);

/* Gives a follower that asked for `--region auto` the region of its address. The secret keeps that
 * address from other actors, who can read the status. */
void names_choose_region(peer *p, const endpoint *from, const token *secret);

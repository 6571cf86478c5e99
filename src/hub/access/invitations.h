/* The tokens that `sparrow invite` gives to single hosts, on disk. Each admits as the actors' token
 * does, and can be revoked alone. */
#pragma once

#include "hub/access/identity.h"
#include "protocol/limits.h"

#define MAX_INVITATIONS 4096

typedef struct {
    char name[MAX_NAME + 1];
    token token;
} invitation;

/* All zeros is an empty list. */
typedef struct {
    invitation *items; /* by name */
    size_t count;
} invitation_list;

/* A run without the file has none. After a failure there is nothing to free. */
spw_status invitations_load(const char *run, invitation_list *out, spw_error *err);
void invitations_free(invitation_list *list);

/* Each gives NULL if there is none. */
const invitation *invitations_find_name(const invitation_list *list, const char *name);
const invitation *invitations_find_token(const invitation_list *list, const token *shown);

/* Gives the URL of the invitation with this name, which it makes if there is none. */
spw_status invitations_add(const char *run, const char *name, url *out, spw_error *err);
/* A running hub notices within a second. */
spw_status invitations_remove(const char *run, const char *name, spw_error *err);

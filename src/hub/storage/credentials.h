/* Checks the files that hold a run's key, tokens and publisher. Each call can block. */
#pragma once

#include "hub/access/identity.h"
#include "store/damage.h"

/* False if the file of that name cannot be used as it is. A URL's file always can. */
bool credential_is_sound(const char *run, const char *name);

/* What the operator can do about a damaged file of that name. */
const char *credential_advice(const char *name);

/* For a hub that is starting. Corrects what a checksum can, and deletes what the hub can do
 * without. Fails, with advice, if the key or the tokens are lost. */
spw_status credentials_mend(const char *run, damage_log *damage, spw_error *err);

/* Tells each client where to fetch from, and each relay whom it may serve. */
#pragma once

#include "hub/serve/state.h"

/* Call it when a follower of this relay leaves. */
void assignment_outdate_passes(serving *s, uint64_t relay_number);
void assignment_update(serving *s);

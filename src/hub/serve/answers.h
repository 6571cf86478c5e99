/* Answers each NEED with an offer of the next parcel. */
#pragma once

#include "hub/serve/state.h"

/* Call it at each turn while the client's NEED waits. */
void answers_try(serving *s, const peer *p);
/* Withdraws a start from the hub or the base once a relay can give the client one instead. */
void answers_reconsider(serving *s, const peer *p);

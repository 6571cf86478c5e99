/* Brings clients up to date, by the rules in src/delivery/. It tells each client where to fetch
 * from, and answers each NEED with the next parcel. All calls need the loop's lock. */
#pragma once

#include "hub/serve/state.h"

void serve_on_join(serving *s, const peer *p);
void serve_on_leave(serving *s, const peer *p);
/* Takes NEED, REPORT, RELAY_FAILED, WANT_LINKS or BUCKET_FAILED. */
void serve_on_message(serving *s, const peer *p, const message *m);
void serve_tick(serving *s);
/* Call it once the loop has stopped. */
void serve_close(serving *s);

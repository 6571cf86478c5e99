/* Asks the hub how the run is going. */
#pragma once

#include "base/bytes.h"

/* Appends the hub's answer, which is JSON. The arguments are as in spw_client_options. */
spw_status query_status(const char *hub_url, uint32_t timeout_ms, buffer *answer, spw_error *err);

/* Asks the hub how the run is going. */
#pragma once

#include "checkpoint/json.h"

/* Appends the hub's answer, which is JSON. The arguments are as in spw_client_options. */
spw_status query_status(const char *hub_url, uint32_t timeout_ms, buffer *answer, spw_error *err);
/* The same, parsed. The caller releases it. */
spw_status query_status_object(const char *hub_url, uint32_t timeout_ms, json_t **out,
                               spw_error *err);

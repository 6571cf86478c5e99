/* The small file that describes a version. */
#pragma once

#include "store/catalog.h"

#include <jansson.h>

json_t *version_record_to_json(const catalog_entry *entry);
bool version_record_from_json(const json_t *record, catalog_entry *entry);

typedef enum {
    VERSION_RECORD_SOUND,
    VERSION_RECORD_UNSEALED,  /* it has no checksum, as the first release wrote none */
    VERSION_RECORD_CORRECTED, /* the file is damaged, but the entry is what it once said */
    VERSION_RECORD_LOST       /* the file is missing or damaged, and there is no entry */
} version_record_state;

/* These two can block. The first fails only for a file that cannot be opened, or is of a newer
 * format. */
spw_status version_record_read(const char *path, int64_t number, catalog_entry *entry,
                               version_record_state *state, spw_error *err);
/* Creates or replaces the file, in one durable step. */
spw_status version_record_write(const char *path, const catalog_entry *entry, spw_error *err);

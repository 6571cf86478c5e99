/* Reading JSON that a person wrote: a mistake gets the field's name and what was expected.
 *
 * The first mistake is remembered and later calls do nothing, so a caller checks once. */
#pragma once

#include "checkpoint/json.h"

#include <math.h>

#define FIELDS_MAX_BYTES MIB
#define FIELD_REQUIRED NAN

/* An object, and where it is in its file. */
typedef struct {
    json_t *object;
    char path[48]; /* empty, or with a dot at the end */
    spw_error *err;
} fields;

/* Allows comments after //, trailing commas, a byte-order mark and UTF-16. */
spw_status fields_load(const char *path, json_t **out, spw_error *err);

/* `known` lists the fields that an object may have, as "a, b, c". `err` starts as SPW_OK. */
fields fields_of(json_t *root, const char *known, spw_error *err);
fields field_object(const fields *f, const char *name, const char *known);
/* The length of a list of 1 to `most` objects. */
size_t field_list(const fields *f, const char *name, size_t most);
fields field_item(const fields *f, const char *name, size_t index, const char *known);

bool field_is_given(const fields *f, const char *name);
/* These return `usual`, the default, if the field is absent. */
double field_number(const fields *f, const char *name, double least, double most, double usual);
uint32_t field_count(const fields *f, const char *name, uint32_t least, uint32_t most,
                     double usual);
bool field_switch(const fields *f, const char *name, bool usual);
/* A NULL `usual` makes it required. `room` counts the NUL. */
const char *field_text(const fields *f, const char *name, size_t room, const char *usual);
/* The index of the field's value in `words`, a list like "a, b, c". The default is 0. */
unsigned field_choice(const fields *f, const char *name, const char *words);

/* Records a mistake, with the field's name before the message. */
void field_fail(const fields *f, const char *name, const char *format, ...) PRINTF_LIKE(3);

#include "protocol/origin.h"

#define FIRST_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_"

/* Returns the end of the name that the text begins with, or NULL. */
static const char *skip_name(const char *text) {
    return strspn(text, FIRST_CHARACTERS) ? text + strspn(text, FIRST_CHARACTERS ".-") : NULL;
}

spw_status origin_set(base_origin *out, const char *repository, const char *revision,
                      spw_error *err) {
    const char *end = skip_name(repository);
    if (end && *end == '/')
        end = skip_name(end + 1);
    if (!end || *end || end - repository > MAX_REPOSITORY || strstr(repository, ".."))
        return FAIL(err, SPW_INVALID, "a base model's repository is named as OWNER/NAME");
    if (strspn(revision, "0123456789abcdef") != REVISION_DIGITS || revision[REVISION_DIGITS])
        return FAIL(err, SPW_INVALID, "a base model's revision is a commit's %d hex digits",
                    REVISION_DIGITS);
    base_origin checked = {0};
    memcpy(checked.repository, repository, (size_t)(end - repository));
    memcpy(checked.revision, revision, REVISION_DIGITS);
    *out = checked;
    return SPW_OK;
}

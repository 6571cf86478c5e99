#include "bucket/settings.h"

#include "base/text.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#define MAX_PROFILE_FILE MIB
#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789.-_"
#define BYTE_ORDER_MARK "\xEF\xBB\xBF"

static slice slice_of(const char *text) {
    return (slice){(const uint8_t *)text, text ? strlen(text) : 0};
}

static slice trimmed(slice text) {
    while (text.size && isspace(text.data[0]))
        text = (slice){text.data + 1, text.size - 1};
    while (text.size && isspace(text.data[text.size - 1]))
        text.size--;
    return text;
}

static slice variable(const char *name) {
    return trimmed(slice_of(getenv(name)));
}

static slice either(slice first, slice second) {
    return first.size ? first : second;
}

static spw_status copy_text(slice text, const char *what, char *out, size_t capacity,
                            spw_error *err) {
    if (text.size >= capacity)
        return FAIL(err, SPW_INVALID, "%s is over the limit of %zu bytes", what, capacity - 1);
    snprintf(out, capacity, "%.*s", (int)text.size, text.size ? (const char *)text.data : "");
    return SPW_OK;
}

/* ---- Profiles -------------------------------------------------------------------------------- */

/* These files are read here because inih's lines are too short for a session token. */
typedef struct {
    char name[256];
    char paths[2][PATH_MAX]; /* the credentials, and the config */
    buffer texts[2];
} profile;

static spw_status load_profile(profile *p, spw_error *err) {
    static const char *const variables[] = {"AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE"},
                             *const defaults[] = {"~/.aws/credentials", "~/.aws/config"};
    TRY(copy_text(either(variable("AWS_PROFILE"), slice_of("default")), "AWS_PROFILE", p->name,
                  sizeof p->name, err));
    for (size_t i = 0; i < COUNT_OF(p->paths); i++) {
        const char *given = getenv(variables[i]), *home = getenv("HOME");
        given = given && *given ? given : defaults[i];
        const bool is_at_home = home && text_starts_with(given, "~/");
        snprintf(p->paths[i], PATH_MAX, "%s%s", is_at_home ? home : "", given + is_at_home);
        if (path_exists(p->paths[i]) && !path_same_file(p->paths[i], "/dev/null"))
            TRY(file_load(p->paths[i], MAX_PROFILE_FILE, &p->texts[i], err));
    }
    return SPW_OK;
}

static void free_profile(profile *p) {
    for (size_t i = 0; i < COUNT_OF(p->texts); i++)
        buffer_free(&p->texts[i]);
}

/* Takes the text before the next `separator`, or all of it. */
static slice take_until(slice *text, char separator) {
    const uint8_t *found = text->size ? memchr(text->data, separator, text->size) : NULL;
    const slice taken = {text->data, found ? (size_t)(found - text->data) : text->size};
    *text = found ? (slice){found + 1, text->size - taken.size - 1} : (slice){0};
    return taken;
}

static bool skip_start(slice *text, const char *start) {
    const size_t size = strlen(start);
    if (text->size < size || strncasecmp((const char *)text->data, start, size) != 0)
        return false;
    *text = (slice){text->data + size, text->size - size};
    return true;
}

static slice find_value(slice text, const char *section, const char *key) {
    bool is_inside = false;
    skip_start(&text, BYTE_ORDER_MARK);
    while (text.size) {
        slice line = trimmed(take_until(&text, '\n'));
        if (skip_start(&line, "[")) {
            slice name = trimmed(take_until(&line, ']'));
            skip_start(&name, "profile ");
            name = trimmed(name);
            is_inside = name.size == strlen(section) && memcmp(name.data, section, name.size) == 0;
            continue;
        }
        slice name = trimmed(take_until(&line, '='));
        if (is_inside && skip_start(&name, key) && !name.size)
            return trimmed(line);
    }
    return (slice){0};
}

static slice profile_value(const profile *p, const char *key) {
    return either(find_value(buffer_slice(&p->texts[0]), p->name, key),
                  find_value(buffer_slice(&p->texts[1]), p->name, key));
}

/* ---- Keys ------------------------------------------------------------------------------------ */

static spw_status take_keys(const profile *p, bucket_keys *out, spw_error *err) {
    const bool in_variables =
        variable("AWS_ACCESS_KEY_ID").size || variable("AWS_SECRET_ACCESS_KEY").size;
    const struct {
        const char *name;
        char *text;
        size_t capacity;
    } fields[] = {{"AWS_ACCESS_KEY_ID", out->id, sizeof out->id},
                  {"AWS_SECRET_ACCESS_KEY", out->secret, sizeof out->secret},
                  {"AWS_SESSION_TOKEN", out->session_token, sizeof out->session_token}};
    for (size_t i = 0; i < COUNT_OF(fields); i++)
        TRY(copy_text(in_variables ? variable(fields[i].name) : profile_value(p, fields[i].name),
                      fields[i].name, fields[i].text, fields[i].capacity, err));
    for (size_t i = 0; i < COUNT_OF(fields) && !in_variables; i++)
        if (strspn(fields[i].text, "\"'") || strstr(fields[i].text, " #"))
            return FAIL(err, SPW_DENIED, "write %s under [%s] in %s with no quotes or comment",
                        fields[i].name, p->name, p->paths[0]);
    if (out->id[0] && out->secret[0])
        return SPW_OK;
    if (in_variables)
        return FAIL(err, SPW_DENIED,
                    "set both AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or neither");
    return FAIL(
        err, SPW_DENIED,
        "there are no keys for the bucket: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
        "or write them under [%s] in %s, as UTF-8. Roles, SSO and credential_process are not read",
        p->name, p->paths[0]);
}

spw_status bucket_keys_load(bucket_keys *out, spw_error *err) {
    profile p = {0};
    spw_status status = load_profile(&p, err);
    if (status == SPW_OK)
        status = take_keys(&p, out, err);
    free_profile(&p);
    return status;
}

/* ---- The address ----------------------------------------------------------------------------- */

static bool consists_of(const char *text, const char *characters) {
    return *text && !text[strspn(text, characters)];
}

/* A server may resolve "." and "..", which would lead out of the prefix. */
static spw_status parse_url(const char *url, char name[64], bucket_settings *out, spw_error *err) {
    slice rest = trimmed(slice_of(url));
    if (!skip_start(&rest, "s3://") ||
        copy_text(take_until(&rest, '/'), "", name, 64, NULL) != SPW_OK ||
        !consists_of(name, NAME_CHARACTERS) || !isalnum((unsigned char)name[0]))
        return FAIL(err, SPW_INVALID,
                    "a bucket is given as s3://BUCKET/PREFIX, and another store's address in "
                    "AWS_ENDPOINT_URL");
    while (rest.size && rest.data[rest.size - 1] == '/')
        rest.size--;
    TRY(copy_text(rest, "the bucket's prefix", out->prefix, MAX_BUCKET_PREFIX + 1, err));
    snprintf(out->url, sizeof out->url, "s3://%s%s%s", name, rest.size ? "/" : "", out->prefix);
    text_make_printable(out->url);
    bool is_plain = text_ends_with(out->url, out->prefix);
    out->prefix[rest.size] = rest.size ? '/' : '\0';
    while (rest.size) {
        const slice level = take_until(&rest, '/');
        is_plain &= level.size > 2 || memcmp(level.data, "..", level.size) != 0;
    }
    return is_plain ? SPW_OK
                    : FAIL(err, SPW_INVALID,
                           "a bucket's prefix is printable UTF-8, with no level that is empty, "
                           "\".\" or \"..\"");
}

static spw_status parse_endpoint(slice endpoint, const char *name, bucket_settings *out,
                                 spw_error *err) {
    out->is_secure = skip_start(&endpoint, "https://");
    if (!(out->is_secure || skip_start(&endpoint, "http://")) ||
        copy_text(take_until(&endpoint, '/'), "", out->host, sizeof out->host, NULL) != SPW_OK ||
        !consists_of(out->host, NAME_CHARACTERS ":[]") || endpoint.size)
        return FAIL(err, SPW_INVALID,
                    "AWS_ENDPOINT_URL is https://HOST[:PORT] or http://HOST[:PORT], with no bucket "
                    "or path");
    /* The signature covers the Host header, from which libcurl leaves the usual port out. */
    if (text_ends_with(out->host, out->is_secure ? ":443" : ":80"))
        *strrchr(out->host, ':') = '\0';
    snprintf(out->path, sizeof out->path, "/%s/", name);
    return SPW_OK;
}

/* A name with a dot would not match the wildcard in S3's certificate. */
static void address_at_aws(const char *name, bucket_settings *out) {
    const bool in_host = consists_of(name, "abcdefghijklmnopqrstuvwxyz0123456789-");
    out->is_secure = true;
    snprintf(out->host, sizeof out->host, "%s%ss3.%s.amazonaws.com%s", in_host ? name : "",
             in_host ? "." : "", out->region, text_starts_with(out->region, "cn-") ? ".cn" : "");
    snprintf(out->path, sizeof out->path, "/%s%s", in_host ? "" : name, in_host ? "" : "/");
}

static spw_status take_settings(const char *url, profile *p, bucket_settings *out, spw_error *err) {
    char name[64];
    TRY(parse_url(url, name, out, err));
    TRY(load_profile(p, err));
    const slice region = either(either(variable("AWS_REGION"), variable("AWS_DEFAULT_REGION")),
                                either(profile_value(p, "region"), slice_of("us-east-1")));
    TRY(copy_text(region, "AWS_REGION", out->region, sizeof out->region, err));
    if (!consists_of(out->region, NAME_CHARACTERS))
        return FAIL(err, SPW_INVALID, "\"%s\" is not a region, such as us-east-1", out->region);
    TRY(copy_text(either(variable("AWS_CA_BUNDLE"), profile_value(p, "ca_bundle")), "AWS_CA_BUNDLE",
                  out->ca_file, sizeof out->ca_file, err));
    const slice endpoint =
        either(either(variable("AWS_ENDPOINT_URL_S3"), variable("AWS_ENDPOINT_URL")),
               profile_value(p, "endpoint_url"));
    if (endpoint.size)
        TRY(parse_endpoint(endpoint, name, out, err));
    else
        address_at_aws(name, out);
    return take_keys(p, &out->keys, err);
}

spw_status bucket_settings_load(const char *url, bucket_settings *out, spw_error *err) {
    profile p = {0};
    memset(out, 0, sizeof *out);
    const spw_status status = take_settings(url, &p, out, err);
    free_profile(&p);
    return status;
}

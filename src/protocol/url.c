#include "protocol/url.h"

#include "base/text.h"

#include <ctype.h>
#include <openssl/crypto.h>
#include <stdio.h>

bool token_equal(const token *a, const token *b) {
    return CRYPTO_memcmp(a, b, sizeof *a) == 0;
}

url_text url_format(const url *u) {
    char secret[2 * sizeof u->token + 1], fingerprint[2 * sizeof u->fingerprint + 1];
    hex_encode(u->token.bytes, sizeof u->token, secret);
    hex_encode(u->fingerprint.bytes, sizeof u->fingerprint, fingerprint);
    url_text out;
    snprintf(out.text, sizeof out.text, URL_SCHEME "%s@%s/%s", secret,
             address_format(&u->address).text, fingerprint);
    return out;
}

/* A URL is ASCII with no spaces. Dropping everything else undoes what editors and shells do to a
 * saved one: line ends, wrapping, byte order marks and UTF-16. */
static bool keep_graphic(slice text, char *out, size_t capacity) {
    size_t length = 0;
    for (size_t i = 0; i < text.size && length < capacity; i++)
        if (text.data[i] < 0x80 && isgraph(text.data[i]) && !strchr("\"'", text.data[i]))
            out[length++] = (char)text.data[i];
    out[length < capacity ? length : 0] = '\0';
    return length < capacity;
}

spw_status url_parse(slice text, url *out, spw_error *err) {
    url_text clean;
    if (!keep_graphic(text, clean.text, sizeof clean.text) ||
        !text_starts_with(clean.text, URL_SCHEME))
        return FAIL(err, SPW_INVALID,
                    "the hub's URL is not one " URL_SCHEME " line: give the contents of the hub's "
                    "trainer.url or actor.url, or @ and that file's path");
    char *secret = clean.text + strlen(URL_SCHEME);
    char *at = strchr(secret, '@'), *slash = at ? strchr(at, '/') : NULL;
    if (!slash)
        return FAIL(err, SPW_INVALID,
                    "the hub's URL is not " URL_SCHEME "TOKEN@HOST:PORT/FINGERPRINT");
    *at = *slash = '\0';
    if (strlen(secret) != 2 * sizeof out->token ||
        !hex_decode(secret, sizeof out->token, out->token.bytes))
        return FAIL(err, SPW_INVALID, "the token in the hub's URL is not %zu hex digits",
                    2 * sizeof out->token);
    if (strlen(slash + 1) != 2 * sizeof out->fingerprint ||
        !hex_decode(slash + 1, sizeof out->fingerprint, out->fingerprint.bytes))
        return FAIL(err, SPW_INVALID, "the fingerprint in the hub's URL is not %zu hex digits",
                    2 * sizeof out->fingerprint);
    spw_status status = address_parse(at + 1, &out->address, err);
    if (status != SPW_OK)
        error_prefix(err, "the hub's URL");
    return status;
}

void url_hide_tokens(char *text) {
    while ((text = strstr(text, URL_SCHEME))) {
        text += strlen(URL_SCHEME);
        memset(text, '*', strspn(text, "0123456789abcdefABCDEF"));
    }
}

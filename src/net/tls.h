/* TLS 1.3 with self-signed certificates, which clients know by their fingerprint. */
#pragma once

#include "protocol/url.h"

#include <openssl/types.h>

sha256 sha256_of(slice data);

spw_status random_fill(void *out, size_t size, spw_error *err);

/* Appends a new private key and its certificate, as PEM. */
spw_status tls_make_identity(buffer *pem, spw_error *err);

spw_status tls_open_server(slice pem, SSL_CTX **out, sha256 *fingerprint, spw_error *err);
/* The context verifies no certificate: compare tls_peer_fingerprint() before sending anything. */
spw_status tls_open_client(SSL_CTX **out, spw_error *err);
void tls_close(SSL_CTX *context);

sha256 tls_peer_fingerprint(const SSL *session);

/* Returns the reason for this thread's last OpenSSL failure, and clears it. */
const char *tls_take_reason(void);

/* One half of a sharded publisher:  part HUB 0|1
 *
 * It publishes three versions of one tensor, and prints their digests. Element i of version v is
 * i % 251, plus v at every hundredth element. */
#include <sparrow.h>

#include <stdio.h>
#include <stdlib.h>

#define HALF 100000
#define PATIENCE_MS 60000

static spw_error err;

static void require(spw_status status) {
    if (status == SPW_OK)
        return;
    fprintf(stderr, "%s\n", err.message);
    exit(1);
}

int main(int argc, char **argv) {
    if (argc != 3)
        return 2;
    const uint32_t part = argv[2][0] == '1';
    const spw_client_options options = {
        .size = sizeof options, .hub = argv[1], .part = part, .parts = 2, .session = 7};
    const spw_tensor tensor = {"w", "U8", (const uint64_t[]){2 * HALF}, 1};
    spw_publisher *publisher;
    require(spw_publisher_open(&options, &publisher, &err));
    require(spw_publisher_wait(publisher, PATIENCE_MS, NULL, &err));
    for (size_t number = 0; number < 3; number++) {
        static uint8_t half[HALF];
        for (size_t i = 0; i < HALF; i++)
            half[i] = (uint8_t)((part * HALF + i) % 251 + (i % 100 ? 0 : number));
        spw_version version = {.size = sizeof version};
        require(spw_publisher_begin(publisher, &tensor, 1, NULL, &err));
        require(spw_publisher_put(publisher, "w", part * HALF, half, HALF, &err));
        require(spw_publisher_end(publisher, &err));
        require(spw_publisher_wait(publisher, PATIENCE_MS, &version, &err));
        for (size_t i = 0; i < sizeof version.digest.bytes; i++)
            printf("%02x", version.digest.bytes[i]);
        printf("\n");
    }
    spw_publisher_close(publisher);
    return 0;
}

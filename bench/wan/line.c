/* A long line: holds packets between two TUN devices, and loses some. For kernels without netem.
 *
 * usage: wan_line NAMESPACE DEVICE NAMESPACE DEVICE DELAY_SECONDS LOSS SEED
 * It makes the devices, then prints a line. On stdin, 'c' cuts the line and 'm' mends it. It ends
 * when stdin does. */
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/if_tun.h>
#include <net/if.h>
#include <poll.h>
#include <sched.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

#define NS_A_SECOND 1000000000
#define MAX_PACKET (65536 + 64)
#define PACKETS_A_TURN 64
/* While packets flow, the devices are read this often and not at each arrival, which would cost a
 * wake-up a packet. A short line cannot afford the error. */
#define BATCH_NS 200000
#define LEAST_BATCHED_DELAY_NS (100 * BATCH_NS)

typedef struct packet {
    struct packet *next;
    int64_t due;
    size_t size;
    uint8_t data[];
} packet;

typedef struct {
    int from, to;
    packet *first, *last;
} direction;

typedef struct {
    int64_t delay;
    double loss;
    bool cut;
} conditions;

static int64_t clock_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * NS_A_SECOND + now.tv_nsec;
}

static int open_device(const char *namespace, const char *name, bool offload) {
    int space = open(namespace, O_RDONLY);
    if (space < 0 || setns(space, CLONE_NEWNET) != 0)
        err(1, "cannot enter %s", namespace);
    close(space);
    struct ifreq request = {.ifr_flags = IFF_TUN | IFF_NO_PI | IFF_VNET_HDR};
    snprintf(request.ifr_name, sizeof request.ifr_name, "%s", name);
    int fd = open("/dev/net/tun", O_RDWR | O_NONBLOCK);
    if (fd < 0 || ioctl(fd, TUNSETIFF, &request) != 0 ||
        ioctl(fd, TUNSETOFFLOAD, TUN_F_CSUM | (offload ? TUN_F_TSO4 : 0)) != 0)
        err(1, "cannot make the TUN device %s", name);
    return fd;
}

/* Returns how many packets it read. */
static int take_in(direction *d, const conditions *line, int64_t now) {
    static uint8_t data[MAX_PACKET];
    int count = 0;
    for (ssize_t size; count < PACKETS_A_TURN && (size = read(d->from, data, sizeof data)) > 0;) {
        count++;
        if (line->cut || drand48() < line->loss)
            continue;
        packet *p = malloc(sizeof *p + (size_t)size);
        if (!p)
            err(1, "cannot hold a packet");
        *p = (packet){.due = now + line->delay, .size = (size_t)size};
        memcpy(p->data, data, p->size);
        *(d->first ? &d->last->next : &d->first) = p;
        d->last = p;
    }
    return count;
}

/* Returns when the next packet is due, or `latest` if that is sooner. */
static int64_t let_out(direction *d, int64_t now, int64_t latest) {
    while (d->first && d->first->due <= now) {
        packet *p = d->first;
        d->first = p->next;
        /* EIO is a device that is not up yet. */
        if (write(d->to, p->data, p->size) < 0 && errno != EIO)
            warn("lost a packet");
        free(p);
    }
    return d->first && d->first->due < latest ? d->first->due : latest;
}

int main(int argc, char **argv) {
    if (argc != 8)
        errx(2, "usage: NAMESPACE DEVICE NAMESPACE DEVICE DELAY_SECONDS LOSS SEED");
    conditions line = {(int64_t)(strtod(argv[5], NULL) * NS_A_SECOND), strtod(argv[6], NULL),
                       false};
    srand48(strtol(argv[7], NULL, 10));
    /* Offloads save most of the work, but one drop would then lose dozens of packets. */
    bool offload = line.loss == 0;
    int a = open_device(argv[1], argv[2], offload), b = open_device(argv[3], argv[4], offload);
    direction there = {.from = a, .to = b}, back = {.from = b, .to = a};
    prctl(PR_SET_TIMERSLACK, 1);
    puts("ready");
    fflush(stdout);

    struct pollfd inputs[] = {{STDIN_FILENO, POLLIN, 0}, {a, POLLIN, 0}, {b, POLLIN, 0}};
    for (;;) {
        int64_t now = clock_ns();
        int taken = take_in(&there, &line, now) + take_in(&back, &line, now);
        int64_t wait = let_out(&back, now, let_out(&there, now, now + NS_A_SECOND / 2)) - now;
        bool batching = line.delay >= LEAST_BATCHED_DELAY_NS && (taken || wait < BATCH_NS);
        wait = taken >= PACKETS_A_TURN ? 0 : batching ? BATCH_NS : wait;
        ppoll(inputs, batching ? 1 : 3, &(struct timespec){.tv_nsec = wait}, NULL);
        if (!inputs[0].revents)
            continue;
        char order;
        if (read(STDIN_FILENO, &order, 1) != 1)
            exit(0);
        line.cut = order == 'c';
    }
}

/* Callers as bare as wrk's, over HTTP or WebSocket: callers http|stream SECONDS FD:FILE...
 *
 * Each open socket FD is sent the bytes of its FILE, and again as soon as they are answered. An
 * answer that differs from the socket's last is printed, as the socket's number and the body in
 * hex. The last line has the answers, the seconds, and the p50 and p99 in milliseconds. */
#define _GNU_SOURCE
#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <time.h>

enum { SIZE = 1 << 20, MOST_EVENTS = 256, TIMEOUT_MS = 30000 };
enum { TEXT = 0x81, PING = 0x89, PONG = 0x8a, MASKED = 0x80 };

struct caller {
    int fd;
    double sent_at;
    size_t request_size, received, last_size;
    unsigned char request[SIZE], buffer[SIZE], last[SIZE];
};

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec / 1e9;
}

static void put(struct caller *c, const void *bytes, size_t size) {
    if (send(c->fd, bytes, size, MSG_NOSIGNAL) != (ssize_t)size) err(1, "send");
}

static void ask(struct caller *c) {
    c->sent_at = now();
    put(c, c->request, c->request_size);
}

static void drop(struct caller *c, size_t size) {
    memmove(c->buffer, c->buffer + size, c->received -= size);
}

/* These two give the length of the answer's head and set its body's, or give 0 until it is whole. */
static size_t http_answer(struct caller *c, size_t *size) {
    char *text = (char *)c->buffer;
    text[c->received] = 0;
    char *end = strstr(text, "\r\n\r\n");
    if (!end) return 0;
    char *length = strcasestr(text, "\r\ncontent-length:");
    if (strncmp(text, "HTTP/1.1 200", 12) || !length) errx(1, "the server answered %s", text);
    size_t head = end + 4 - text;
    *size = strtoul(length + 17, NULL, 10);
    return c->received >= head + *size ? head : 0;
}

static size_t stream_answer(struct caller *c, size_t *size) {
    for (unsigned char *frame = c->buffer; c->received >= 2;) {
        *size = frame[1];
        size_t head = *size < 126 ? 2 : *size == 126 ? 4 : 10;
        if (c->received < head) return 0;
        if (head > 2) *size = 0;
        for (size_t i = 2; i < head; i++) *size = *size << 8 | frame[i];
        if (c->received - head < *size) return 0;
        if (frame[0] == TEXT) return head;
        if (frame[0] != PING || head > 2) errx(1, "the server sent a frame of kind %#x", frame[0]);
        unsigned char pong[6 + 125] = {PONG, MASKED | *size}; /* a mask of zeros changes nothing */
        memcpy(pong + 6, frame + head, *size);
        put(c, pong, 6 + *size);
        drop(c, head + *size);
    }
    return 0;
}

static void print_if_new(struct caller *c, int number, const unsigned char *body, size_t size) {
    if (size && size == c->last_size && !memcmp(body, c->last, size)) return;
    memcpy(c->last, body, c->last_size = size);
    printf("%d ", number);
    for (size_t i = 0; i < size; i++) {
        putchar_unlocked("0123456789abcdef"[body[i] >> 4]);
        putchar_unlocked("0123456789abcdef"[body[i] & 15]);
    }
    putchar('\n');
}

static int ascending(const void *a, const void *b) {
    return (*(const float *)a > *(const float *)b) - (*(const float *)a < *(const float *)b);
}

int main(int argc, char **argv) {
    if (argc < 4) errx(2, "Usage: callers http|stream SECONDS FD:FILE...");
    const int is_stream = !strcmp(argv[1], "stream"), count = argc - 3, poller = epoll_create1(0);
    struct caller *callers = calloc(count, sizeof *callers);
    if (!callers || poller < 0) err(1, "start");
    for (int i = 0; i < count; i++) {
        char *path;
        callers[i].fd = strtol(argv[3 + i], &path, 10);
        FILE *file = fopen(path + 1, "rb");
        if (!file) err(1, "%s", path + 1);
        callers[i].request_size = fread(callers[i].request, 1, SIZE, file);
        if (!feof(file)) errx(1, "a request is over %d bytes", SIZE);
        fclose(file);
        struct epoll_event event = {EPOLLIN, {.u32 = i}};
        if (epoll_ctl(poller, EPOLL_CTL_ADD, callers[i].fd, &event)) err(1, "epoll_ctl");
    }

    float *waits = NULL;
    size_t answered = 0, room = 0;
    const double start = now(), end = start + atof(argv[2]);
    for (int i = 0; i < count; i++) ask(&callers[i]);
    for (int waiting = count; waiting;) {
        struct epoll_event events[MOST_EVENTS];
        const int ready = epoll_wait(poller, events, MOST_EVENTS, TIMEOUT_MS);
        if (ready <= 0) errx(1, "no answer came in %d ms", TIMEOUT_MS);
        for (int i = 0; i < ready; i++) {
            const int number = events[i].data.u32;
            struct caller *c = &callers[number];
            const ssize_t got = recv(c->fd, c->buffer + c->received, SIZE - 1 - c->received, 0);
            if (got <= 0) errx(1, "the server closed a connection, or its answer is too long");
            c->received += got;
            size_t size, head = is_stream ? stream_answer(c, &size) : http_answer(c, &size);
            if (!head) continue;
            const double time = now();
            if (answered == room && !(waits = realloc(waits, (room += SIZE) * sizeof *waits)))
                err(1, "realloc");
            waits[answered++] = 1000 * (time - c->sent_at);
            print_if_new(c, number, c->buffer + head, size);
            drop(c, head + size);
            if (time < end) ask(c);
            else waiting--;
        }
    }
    const double seconds = now() - start;
    qsort(waits, answered, sizeof *waits, ascending);
    printf("[%zu, %f, %f, %f]\n", answered, seconds, waits[answered / 2], waits[answered * 99 / 100]);
}

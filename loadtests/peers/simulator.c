/* Episodes of 200 steps, each of which waits WAIT microseconds, give or take JITTER. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int main(int argc, char **argv) {
    if (argc != 3) return fputs("Usage: simulator WAIT JITTER\n", stderr), 2;
    const int wait = atoi(argv[1]), jitter = atoi(argv[2]);
    char line[4096];
    int steps = 0;
    srand(getpid());
    while (fgets(line, sizeof line, stdin)) {
        steps = strstr(line, "\"reset\"") ? 0 : steps + 1;
        if (wait) usleep(wait - jitter + rand() % (2 * jitter + 1));
        printf("{\"observation\": [0.0125, %.4f, -0.0321, 0.25], \"reward\": 1.0, "
               "\"terminated\": false, \"truncated\": %s, \"info\": {}}\n",
               steps / 200.0, steps == 200 ? "true" : "false");
        fflush(stdout);
    }
}

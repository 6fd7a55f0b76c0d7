// Opens a pool, reuses a block in stream order, runs out of memory, and reads statistics.
//
//   cc example.c $(pkg-config --cflags --libs usmpool) -o example
//   ./example                  # on the simulated device
//   ./example provider=cuda    # on CUDA's default stream

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <usmpool.h>

static const size_t MIB = 1 << 20;

static void check(usmpool_status status) {
    if (status != USMPOOL_OK) {
        fprintf(stderr, "%s\n", usmpool_last_error());
        exit(EXIT_FAILURE);
    }
}

int main(int argc, char **argv) {
    usmpool_pool *pool;
    usmpool_stream *stream;
    check(usmpool_pool_open(argc > 1 ? argv[1] : "provider=sim", &pool));
    check(usmpool_ctl_set(pool, "limit", "256 MiB"));
    check(usmpool_stream_adopt(pool, NULL, 0, &stream));

    // Work on a stream runs in order, so its next step can have the last one's memory at once.
    void *block;
    for (int step = 0; step < 100; step++) {
        check(usmpool_allocate_on(pool, 200 * MIB, 0, stream, &block));
        // A runtime launches its kernels here.
        check(usmpool_free_on(pool, block, stream));
    }
    uint64_t peak;
    check(usmpool_ctl_get_u64(pool, "stats.held_peak", &peak));
    printf("100 steps held %" PRIu64 " MiB\n", peak / MIB);

    void *extra;
    check(usmpool_allocate(pool, 200 * MIB, 0, &block));
    if (usmpool_allocate(pool, 100 * MIB, 0, &extra) != USMPOOL_OVER_LIMIT) return EXIT_FAILURE;
    printf("refused: %s\n", usmpool_last_error());
    check(usmpool_free(pool, block));

    check(usmpool_stream_retire(pool, stream));
    check(usmpool_stream_release(stream));
    check(usmpool_pool_close(pool));
}

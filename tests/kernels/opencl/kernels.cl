// Each work item takes one stretch of the words.
#define FOR_EACH_WORD(index, words)                                         \
    for (ulong index = (words) * get_global_id(0) / get_global_size(0),     \
               end = (words) * (get_global_id(0) + 1) / get_global_size(0); \
         index < end; index++)

// Word i must be seed + i. More rounds only make the kernel slower.
kernel void fill(volatile global uint *data, ulong words, uint seed, uint rounds) {
    for (uint round = 0; round < rounds; round++) {
        FOR_EACH_WORD(index, words) {
            data[index] = seed + (uint)index;
        }
    }
}

kernel void check(global const uint *data, ulong words, uint seed, global uint *corrupt) {
    FOR_EACH_WORD(index, words) {
        if (data[index] != seed + (uint)index) {
            *corrupt = 1;
        }
    }
}

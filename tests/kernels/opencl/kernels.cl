// Word i must be seed + i. More rounds only make the kernel slower.
kernel void fill(volatile global uint *data, uint seed, uint rounds) {
    size_t index = get_global_id(0);
    for (uint round = 0; round < rounds; round++) {
        data[index] = seed + (uint)index;
    }
}

kernel void check(global const uint *data, uint seed, global uint *corrupt) {
    size_t index = get_global_id(0);
    if (data[index] != seed + (uint)index) {
        *corrupt = 1;
    }
}

// Runs kernels that were built for another processor: it reads each call with its memory, and writes the memory back.
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static void *next_block(int64_t *bytes) {
    if (fread(bytes, sizeof *bytes, 1, stdin) != 1)
        exit(0);
    void *block = malloc(*bytes + 1);
    return fread(block, 1, *bytes, stdin) == (size_t)*bytes ? block : NULL;
}

int main(void) {
    for (;;) {
        int64_t bytes;
        char *name = next_block(&bytes), **fields = next_block(&bytes);
        // For each tensor, the earlier tensor (or -1, for the call's struct) and its field that is to point to it.
        int64_t(*pointers)[2] = next_block(&bytes), tensors = bytes / 16, sizes[tensors + 1];
        char *memory[tensors + 1];
        for (int i = 0; i < tensors; i++) {
            char **owner = pointers[i][0] < 0 ? fields : (char **)memory[pointers[i][0]];
            owner[pointers[i][1]] = memory[i] = next_block(&sizes[i]);
        }
        ((void (*)(void *))dlsym(dlopen(NULL, RTLD_NOW), name))(fields);
        for (int i = 0; i < tensors; i++)
            fwrite(memory[i], 1, sizes[i], stdout), free(memory[i]);
        fflush(stdout);
    }
}

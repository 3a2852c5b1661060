/* A libcuda.so.1 with the signatures of cuda.h, for what compat/streams.py calls. Its streams run when they are told to. */
#include <stddef.h>
#include <stdint.h>

enum { SUCCESS, INVALID_VALUE, INVALID_CONTEXT = 201, ALREADY_REGISTERED = 712, NOT_SUPPORTED = 801, IN_CAPTURE = 900 };
enum { STREAMS = 4, DEPTH = 4096 };
static const uint64_t ELSEWHERE = 1ULL << 60; /* so that a host's pointer does not do for the device's */

int capturing, refusing, depth; /* the last is that of the stack of contexts */
static char contexts[8], *start;
static size_t size;
static struct { long done, queued; uint32_t *word[DEPTH], value[DEPTH]; } streams[STREAMS];

int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return SUCCESS; }

int cuDevicePrimaryCtxRetain(char **context, int device) { *context = contexts + device; return SUCCESS; }

int cuCtxPushCurrent_v2(char *context) {
    return context < contexts || context >= contexts + sizeof contexts ? INVALID_CONTEXT : (depth++, SUCCESS);
}

int cuCtxPopCurrent_v2(char **context) { *context = contexts; depth--; return SUCCESS; }

int cuStreamIsCapturing(void *stream, int *status) { *status = capturing; return depth ? SUCCESS : INVALID_CONTEXT; }

int cuMemHostRegister_v2(char *memory, size_t bytes, unsigned flags) {
    if (capturing) return IN_CAPTURE;
    if (!depth || flags != 3 || (uintptr_t)memory % 4096) return INVALID_VALUE;
    if (memory == start) return ALREADY_REGISTERED;
    start = memory, size = bytes;
    return SUCCESS;
}

int cuMemHostGetDevicePointer_v2(uint64_t *address, char *memory, unsigned flags) {
    *address = (uintptr_t)memory + ELSEWHERE;
    return memory == start && !flags ? SUCCESS : INVALID_VALUE;
}

int cuStreamWriteValue32_v2(uintptr_t stream, uint64_t address, uint32_t value, unsigned flags) {
    char *word = (char *)(address - ELSEWHERE);
    if (refusing) return NOT_SUPPORTED;
    if (!depth || flags || stream >= STREAMS || word < start || word >= start + size || address % 4) return INVALID_VALUE;
    long turn = streams[stream].queued++ % DEPTH;
    streams[stream].word[turn] = (uint32_t *)word, streams[stream].value[turn] = value;
    return SUCCESS;
}

/* Has a stream do the next `count` of its writes. */
void run(int stream, long count) {
    for (; count-- && streams[stream].done < streams[stream].queued; streams[stream].done++)
        *streams[stream].word[streams[stream].done % DEPTH] = streams[stream].value[streams[stream].done % DEPTH];
}

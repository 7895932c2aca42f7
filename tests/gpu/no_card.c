// The part of CUDA's runtime and driver that torch needs to start and to hold tensors: one idle card, whose memory is
// the host's. It runs no kernel. no_card.py builds it.

#include <driver_types.h>
#include <stdlib.h>
#include <string.h>

#define DOES_NOTHING(name) int name() { return cudaSuccess; }
#define ANSWERS(name, type, value) int name(type *answer) { *answer = value; return cudaSuccess; }

enum { ALIGNMENT = 512, MEMORY_KILOHERTZ = 2619000 };
static const size_t MEMORY = (size_t)16 << 30;
static __thread cudaError_t last_error;
static char handle;

ANSWERS(cudaGetDeviceCount, int, 1)
ANSWERS(cudaGetDevice, int, 0)
ANSWERS(cudaDriverGetVersion, int, 99000)
ANSWERS(cudaEventCreateWithFlags, void *, &handle)
ANSWERS(cuCtxGetCurrent, void *, &handle)
ANSWERS(cudaStreamCreateWithPriority, void *, &handle)
DOES_NOTHING(cudaSetDevice)
DOES_NOTHING(cudaDeviceSynchronize)
DOES_NOTHING(cudaStreamSynchronize)
DOES_NOTHING(cudaStreamWaitEvent)
DOES_NOTHING(cudaEventRecord)
DOES_NOTHING(cudaEventRecordWithFlags)
DOES_NOTHING(cudaEventQuery)
DOES_NOTHING(cudaEventSynchronize)
DOES_NOTHING(cudaEventDestroy)
DOES_NOTHING(cudaThreadExchangeStreamCaptureMode)

// An H100.
int cudaGetDeviceProperties(struct cudaDeviceProp *card, int device) {
    *card = (struct cudaDeviceProp){
        .name = "no card", .major = 9, .totalGlobalMem = MEMORY, .warpSize = 32, .multiProcessorCount = 132,
        .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048, .memoryBusWidth = 5120,
    };
    return cudaSuccess;
}

// transformers chooses how to run experts by the memory's speed.
int cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute) {
    *value = attribute == cudaDevAttrMemoryClockRate ? MEMORY_KILOHERTZ : 0;
    return cudaSuccess;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    *flags = 0;
    *active = 1;
    return cudaSuccess;
}

int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0;
    *greatest = -5;
    return cudaSuccess;
}

int cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    *status = cudaStreamCaptureStatusNone;
    return cudaSuccess;
}

int cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    return cudaStreamIsCapturing(stream, status);
}

int cudaMemGetInfo(size_t *unused, size_t *total) {
    *unused = *total = MEMORY;
    return cudaSuccess;
}

int cudaMalloc(void **address, size_t size) {
    return posix_memalign(address, ALIGNMENT, size) ? cudaErrorMemoryAllocation : cudaSuccess;
}

int cudaHostAlloc(void **address, size_t size) { return cudaMalloc(address, size); }

int cudaFree(void *address) {
    free(address);
    return cudaSuccess;
}

int cudaFreeHost(void *address) { return cudaFree(address); }

int cudaPointerGetAttributes(struct cudaPointerAttributes *attributes) {
    *attributes = (struct cudaPointerAttributes){.type = cudaMemoryTypeUnregistered};
    return cudaSuccess;
}

int cudaMemcpyAsync(void *target, const void *source, size_t size) {
    memmove(target, source, size);
    return cudaSuccess;
}

int cudaMemsetAsync(void *target, int byte, size_t size) {
    memset(target, byte, size);
    return cudaSuccess;
}

// torch asks for the last error after each launch. So a kernel that no_card.py has not replaced raises.
int cudaLaunchKernel() { return last_error = cudaErrorNoKernelImageForDevice; }
int __cudaGetKernel() { return cudaLaunchKernel(); }
int __cudaLaunchKernel() { return cudaLaunchKernel(); }

int cudaGetLastError() {
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

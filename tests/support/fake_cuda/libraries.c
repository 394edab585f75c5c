/* The functions of CUDA, cuBLAS, cuDNN and NCCL that must answer for torch to run. No kernel computes anything.
 *
 * What matters to a step's speed is written to a log, a line each:
 *   sync CALL [EVENT]               the host waits for the device
 *   kernel STREAM NAME              a launch
 *   matmul                          a product by cuBLAS or cuDNN
 *   record STREAM EVENT, wait STREAM EVENT
 *   nccl STREAM CALL COMMUNICATOR SIZE RANK COUNT DTYPE PEER
 *   capture STREAM, replay STREAM   of a CUDA graph
 */
#define _GNU_SOURCE
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define GIB ((size_t)1 << 30)
#define COPIED_UP_TO ((size_t)4 << 20)
#define HANDLE ((void *)(uintptr_t)(16 * atomic_fetch_add(&handles, 1)))

static atomic_ulong handles = 1;
static __thread int device, last_error;
static atomic_int active_devices;

static int setting(const char *name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }
static int architecture(void) { return setting("FAKE_CUDA_ARCHITECTURE", 80); }

/* The log. */

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static FILE *log_file;
static char *log_text;
static size_t log_size;

static void note(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    pthread_mutex_lock(&lock);
    if (log_file) vfprintf(log_file, format, arguments);
    pthread_mutex_unlock(&lock);
    va_end(arguments);
}

void fake_start_log(void) {
    pthread_mutex_lock(&lock);
    free(log_text);
    log_file = open_memstream(&log_text, &log_size);
    pthread_mutex_unlock(&lock);
}

const char *fake_end_log(void) {
    pthread_mutex_lock(&lock);
    fclose(log_file);
    log_file = NULL;
    pthread_mutex_unlock(&lock);
    return log_text;
}

/* Devices. */

cudaError_t cudaGetDeviceCount(int *count) { return *count = 8, 0; }
cudaError_t cudaGetDevice(int *own) { return *own = device, 0; }
cudaError_t cudaSetDevice(int own) { return active_devices |= 1 << (device = own), 0; }
cudaError_t cudaDriverGetVersion(int *version) { return *version = CUDART_VERSION, 0; }
cudaError_t cudaRuntimeGetVersion(int *version) { return *version = CUDART_VERSION, 0; }
cudaError_t cudaDeviceCanAccessPeer(int *can, int own, int peer) { return *can = 1, 0; }
int fake_active_devices(void) { return active_devices; }

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *found, int own) {
    *found = (struct cudaDeviceProp){
        .name = "stand-in",
        .major = architecture() / 10,
        .minor = architecture() % 10,
        .totalGlobalMem = 80 * GIB,
        .warpSize = 32,
        .multiProcessorCount = 108,
        .maxThreadsPerBlock = 1024,
        .maxThreadsPerMultiProcessor = 2048,
        .maxBlocksPerMultiProcessor = 32,
        .regsPerBlock = 65536,
        .regsPerMultiprocessor = 65536,
        .sharedMemPerBlock = 48 << 10,
        .sharedMemPerBlockOptin = (architecture() < 90 ? 163 : 227) << 10,
        .sharedMemPerMultiprocessor = (architecture() < 90 ? 164 : 228) << 10,
        .l2CacheSize = 40 << 20,
        .maxThreadsDim = {1024, 1024, 64},
        .maxGridSize = {INT32_MAX, 65535, 65535},
    };
    return 0;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int own) {
    struct cudaDeviceProp all;
    cudaGetDeviceProperties(&all, own);
    switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return *value = all.major, 0;
    case cudaDevAttrComputeCapabilityMinor: return *value = all.minor, 0;
    case cudaDevAttrWarpSize: return *value = all.warpSize, 0;
    case cudaDevAttrMultiProcessorCount: return *value = all.multiProcessorCount, 0;
    case cudaDevAttrMaxThreadsPerBlock: return *value = all.maxThreadsPerBlock, 0;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return *value = all.maxThreadsPerMultiProcessor, 0;
    case cudaDevAttrMaxSharedMemoryPerBlock: return *value = all.sharedMemPerBlock, 0;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return *value = all.sharedMemPerBlockOptin, 0;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return *value = all.sharedMemPerMultiprocessor, 0;
    case cudaDevAttrMaxGridDimX: return *value = all.maxGridSize[0], 0;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return *value = all.maxGridSize[1], 0;
    default: return *value = 0, 0;
    }
}

cudaError_t cudaPeekAtLastError(void) { return last_error; }
cudaError_t cudaGetLastError(void) {
    int error = last_error;
    return last_error = 0, error;
}

cudaError_t cudaGetDriverEntryPointByVersion(
    const char *name, void **function, unsigned version, unsigned long long flags,
    enum cudaDriverEntryPointQueryResult *status
) {
    extern int fake_nothing();
    void *found = dlsym(dlopen("libcuda.so.1", RTLD_LAZY), name);
    *function = found ? found : (void *)fake_nothing;
    if (status) *status = cudaDriverEntryPointSuccess;
    return 0;
}

/* Memory. Its pages cost nothing until they are written to, and the first holds the size. */

cudaError_t cudaMalloc(void **address, size_t size) {
    size_t page = getpagesize();
    if (size > 80 * GIB) return last_error = cudaErrorMemoryAllocation;
    char *start = mmap(NULL, page + size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) return last_error = cudaErrorMemoryAllocation;
    *(size_t *)start = page + size;
    active_devices |= 1 << device;
    return *address = start + page, 0;
}

cudaError_t cudaFree(void *address) {
    if (address) munmap((char *)address - getpagesize(), *(size_t *)((char *)address - getpagesize()));
    return 0;
}

static void *pinned[1 << 12][2];
static atomic_int pinned_count;

cudaError_t cudaHostAlloc(void **address, size_t size, unsigned flags) {
    void **span = pinned[atomic_fetch_add(&pinned_count, 1) % (1 << 12)];
    cudaMalloc(address, size);
    span[0] = *address, span[1] = (char *)*address + size;
    return 0;
}

static int is_pinned(const void *address) {
    for (int i = 0; i < pinned_count && i < 1 << 12; i++)
        if (pinned[i][0] <= address && address < pinned[i][1]) return 1;
    return 0;
}

cudaError_t cudaMallocHost(void **address, size_t size) { return cudaHostAlloc(address, size, 0); }
cudaError_t cudaMemGetInfo(size_t *unused, size_t *total) { return *unused = *total = 80 * GIB, 0; }
cudaError_t cudaGetSymbolAddress(void **address, const void *symbol) { return *address = (void *)symbol, 0; }

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *found, const void *address) {
    *found = (struct cudaPointerAttributes){
        .type = is_pinned(address) ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered, .device = device
    };
    return 0;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind, cudaStream_t stream) {
    if (kind == cudaMemcpyDeviceToHost && !is_pinned(to)) note("sync a copy to pageable memory\n");
    if (size <= COPIED_UP_TO) memmove(to, from, size);
    return 0;
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
    note("sync cudaMemcpy\n");
    return cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, 0);
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t size, cudaStream_t stream) {
    if (size <= COPIED_UP_TO) memset(to, value, size);
    return 0;
}

/* Streams, events and graphs. */

static _Atomic(void *) capture;

static cudaError_t sync_by(const char *call) {
    note("sync %s\n", call);
    return capture ? last_error = cudaErrorStreamCaptureUnsupported : 0;
}

cudaError_t cudaDeviceSynchronize(void) { return sync_by(__func__); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return sync_by(__func__); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return note("sync %s %p\n", __func__, event), 0; }
cudaError_t cudaEventQuery(cudaEvent_t event) { return log_file ? cudaErrorNotReady : 0; }
cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *most) { return *least = 0, *most = -3, 0; }
cudaError_t cudaStreamGetPriority(cudaStream_t stream, int *priority) { return *priority = 0, 0; }
cudaError_t cudaStreamCreate(cudaStream_t *stream) { return *stream = HANDLE, 0; }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) { return *stream = HANDLE, 0; }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int at) { return *stream = HANDLE, 0; }
cudaError_t cudaEventCreate(cudaEvent_t *event) { return *event = HANDLE, 0; }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) { return *event = HANDLE, 0; }
cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t from, cudaEvent_t to) { return *milliseconds = 1, 0; }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) { return note("record %p %p\n", stream, event), 0; }

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
    return cudaEventRecord(event, stream);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
    return note("wait %p %p\n", stream, event), 0;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
    if (!stream) return last_error = cudaErrorStreamCaptureUnsupported;
    return note("capture %p\n", stream), capture = HANDLE, 0;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) { return *graph = capture, capture = NULL, 0; }

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    return *status = capture && stream ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone, 0;
}

cudaError_t cudaStreamGetCaptureInfo(
    cudaStream_t stream, enum cudaStreamCaptureStatus *status, unsigned long long *id, cudaGraph_t *graph,
    const cudaGraphNode_t **before, const cudaGraphEdgeData **edges, size_t *count
) {
    if (id) *id = (uintptr_t)capture;
    if (graph) *graph = capture;
    if (count) *count = 0;
    return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) { return *count = 1, 0; }
cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) { return note("replay %p\n", stream), 0; }

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *made, cudaGraph_t graph, unsigned long long flags) {
    return *made = HANDLE, 0;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *made, cudaGraph_t graph, unsigned long long flags) {
    return *made = HANDLE, 0;
}

/* Kernels. Their names are in a table with open addressing. */

#define SLOTS (1 << 18)
static struct { const void *function; const char *name; } kernels[SLOTS];
static __thread struct { dim3 grid, block; size_t shared; void *stream; } configuration;

static size_t slot_of(const void *function) {
    size_t slot = ((uintptr_t)function >> 4) * 2654435761u % SLOTS;
    while (kernels[slot].function && kernels[slot].function != function) slot = (slot + 1) % SLOTS;
    return slot;
}

void *__cudaRegisterFatBinary(void *binary) { return HANDLE; }
int __cudaGetKernel(const void **kernel, const void *function) { return *kernel = function, 0; }

void __cudaRegisterFunction(void *binary, const void *function, char *code, const char *name) {
    size_t slot = slot_of(function);
    kernels[slot].function = function, kernels[slot].name = name;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void *stream) {
    configuration.grid = grid, configuration.block = block, configuration.shared = shared;
    return configuration.stream = stream, 0;
}

int __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, void **stream) {
    *grid = configuration.grid, *block = configuration.block, *shared = configuration.shared;
    return *stream = configuration.stream, 0;
}

cudaError_t cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **given, size_t shared, cudaStream_t on) {
    unsigned threads = block.x * block.y * block.z;
    if (!grid.x || !grid.y || !grid.z || grid.y > 65535 || grid.z > 65535 || !threads || threads > 1024)
        return last_error = cudaErrorInvalidConfiguration;
    return note("kernel %p %.200s\n", on, kernels[slot_of(kernel)].name), 0;
}

int __cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **given, size_t shared, cudaStream_t on) {
    return cudaLaunchKernel(kernel, grid, block, given, shared, on);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *how, const void *kernel, void **given) {
    return cudaLaunchKernel(kernel, how->gridDim, how->blockDim, given, how->dynamicSmemBytes, how->stream);
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *found, const void *kernel) {
    *found = (struct cudaFuncAttributes){
        .maxThreadsPerBlock = 1024, .binaryVersion = architecture(), .ptxVersion = architecture(), .numRegs = 32
    };
    return 0;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, const void *kernel, int size, size_t shared) {
    return *blocks = 2, 0;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
    int *blocks, const void *kernel, int size, size_t shared, unsigned flags
) {
    return *blocks = 2, 0;
}

/* cuBLAS and cuDNN. */

int fake_matmul(void) { return note("matmul\n"), 0; }
int fake_handle(void **made) { return *made = HANDLE, 0; }

int cublasLtMatmulAlgoGetHeuristic(
    void *handle, void *product, void *a, void *b, void *c, void *d, void *preference, int wanted, void *results,
    int *count
) {
    memset(results, 0, 96);
    return *count = 1, 0;
}

int cudnnBackendCreateDescriptor(int kind, void **made) { return *made = HANDLE, 0; }

int cudnnBackendGetAttribute(void *of, int attribute, int type, int64_t wanted, int64_t *count, void *values) {
    enum { HEURISTIC_RESULTS = 202, INT64 = 3 };
    if (count) *count = attribute == HEURISTIC_RESULTS || type == INT64;
    if (type == INT64 && values) *(int64_t *)values = 0;
    return 0;
}

/* NCCL. A communicator is known by the id that its members were given. */

typedef struct { char bytes[128]; } Id;
typedef struct { long id; int size, rank; } Communicator;

int ncclGetUniqueId(Id *id) {
    memset(id, 0, sizeof *id);
    return *(long *)id = (long)getpid() << 32 | atomic_fetch_add(&handles, 1), 0;
}

int ncclCommInitRankScalable(Communicator **made, int size, int rank, int count, Id *ids) {
    *made = malloc(sizeof **made);
    return **made = (Communicator){*(long *)ids, size, rank}, 0;
}

int ncclCommInitRank(Communicator **made, int size, Id id, int rank) {
    return ncclCommInitRankScalable(made, size, rank, 1, &id);
}

int ncclCommInitRankConfig(Communicator **made, int size, Id id, int rank) {
    return ncclCommInitRankScalable(made, size, rank, 1, &id);
}

int ncclCommCount(Communicator *of, int *size) { return *size = of->size, 0; }
int ncclCommUserRank(Communicator *of, int *rank) { return *rank = of->rank, 0; }
int ncclCommGetAsyncError(Communicator *of, int *error) { return *error = 0, 0; }

static int message(const char *call, Communicator *in, size_t count, int dtype, int peer, void *stream) {
    return note("nccl %p %s %lx %d %d %zu %d %d\n", stream, call, in->id, in->size, in->rank, count, dtype, peer), 0;
}

/* Newer releases have each collective twice, and the second takes one more argument. */
#define COLLECTIVE(call, ...)                                                                    \
    int nccl##call(void *from, void *to, size_t count, int dtype, __VA_ARGS__ Communicator *in, void *stream) { \
        return message(#call, in, count, dtype, -1, stream);                                     \
    }                                                                                            \
    extern __typeof(nccl##call) nccl##call##Config __attribute__((alias("nccl" #call)));

COLLECTIVE(AllGather, )
COLLECTIVE(AlltoAll, )
COLLECTIVE(AllReduce, int op, )
COLLECTIVE(ReduceScatter, int op, )
COLLECTIVE(Broadcast, int root, )

int ncclBcast(void *data, size_t count, int dtype, int root, Communicator *in, void *stream) {
    return ncclBroadcast(data, data, count, dtype, root, in, stream);
}

int ncclSend(void *data, size_t count, int dtype, int peer, Communicator *in, void *stream) {
    return message("Send", in, count, dtype, peer, stream);
}

int ncclRecv(void *data, size_t count, int dtype, int peer, Communicator *in, void *stream) {
    return message("Recv", in, count, dtype, peer, stream);
}

// A stand-in for CUDA's runtime, its driver and NCCL. It opens no socket.
//
// Kernels do nothing, and copies read their source at once. A stream holds no work, only what that
// work would wait for: a time, the end of a stall, and the other ranks of its collectives. A copy to
// pinned memory lands only once its stream has got that far. A collective gives a rank its own data
// back. `lock` guards all the state.
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <list>
#include <map>
#include <mutex>
#include <string>
#include <vector>

namespace {

constexpr int DEVICES = 2, MOST_RANKS = 16;
constexpr uintptr_t FAR = uintptr_t(1) << 61;  // set in a device's addresses, so the host faults
constexpr int READ_WRITE = PROT_READ | PROT_WRITE;

using Counter = std::atomic<long>;
using Guard = std::lock_guard<std::recursive_mutex>;

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// The end of a stream's work. It has passed once the time has come and each counter has its value.
struct Place {
  double time = 0;
  std::map<Counter*, long> counts;

  void follow(const Place& other) {
    time = std::max(time, other.time);
    for (auto [counter, value] : other.counts) counts[counter] = std::max(counts[counter], value);
  }
  bool has_passed() {
    for (auto it = counts.begin(); it != counts.end();)
      it = *it->first >= it->second ? counts.erase(it) : std::next(it);
    return counts.empty() && now() >= time;
  }
};

struct Stream { Place end; int device = 0, priority = 0; };
struct Event { Place place; int device; };
struct LateCopy { Place place; char* to; std::string bytes; };

// Never destroyed, since threads may still be here when the process ends.
auto& lock = *new std::recursive_mutex;
auto& streams = *new std::vector<Stream*>{new Stream{{}, 0}, new Stream{{}, 1}};  // defaults first
auto& late_copies = *new std::list<LateCopy>;
auto& pinned = *new std::map<char*, size_t>;
auto& device_blocks = *new std::map<void*, size_t>;
auto& area_files = *new std::map<uintptr_t, int>;
Counter stalls_ended{0}, pinned_bytes{0};
std::atomic<int> contexts{0};  // a bit for each device that has one
thread_local int current = 0;
thread_local bool has_current_context = false;

void open_context() {
  has_current_context = true;
  contexts |= 1 << current;
}

Stream& stream_of(cudaStream_t handle) {
  open_context();
  Guard guard(lock);
  return uintptr_t(handle) < 3 ? *streams[current] : *(Stream*)handle;  // 0 to 2 name the default
}

template <class Test>
void land_copies(Test is_due) {
  late_copies.remove_if([&](LateCopy& copy) {
    return is_due(copy) && memcpy(copy.to, copy.bytes.data(), copy.bytes.size());
  });
}

bool has_passed(Place& place) {
  Guard guard(lock);
  bool result = place.has_passed();
  land_copies([](LateCopy& copy) { return copy.place.has_passed(); });
  return result;
}

cudaError_t query(Place& place) { return has_passed(place) ? cudaSuccess : cudaErrorNotReady; }

cudaError_t await(const Place& live) {
  Place place = (Guard(lock), Place(live));
  while (!has_passed(place)) usleep(200);
  return cudaSuccess;
}

char* on_host(const void* address) { return (char*)(uintptr_t(address) & ~FAR); }

bool is_pinned(const void* address) {
  Guard guard(lock);
  auto block = pinned.upper_bound((char*)address);
  return block != pinned.begin() && (--block, (char*)address < block->first + block->second);
}

void* new_memory(size_t size) {
  open_context();
  return mmap(0, size ? size : 1, READ_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

}  // namespace

#define OK return cudaSuccess

extern "C" {

// What the tests steer and read.
void stand_in_sleep(cudaStream_t stream, double seconds) {
  Guard guard(lock);
  double& time = stream_of(stream).end.time;
  time = std::max(now(), time) + seconds;
}
void stand_in_stall(cudaStream_t stream) {
  Guard guard(lock);
  stream_of(stream).end.counts[&stalls_ended] = stalls_ended + 1;
}
void stand_in_end_stalls() { stalls_ended++; }
void stand_in_forget_context(int device) { contexts &= ~(1 << device); }
int stand_in_contexts() { return contexts; }
long stand_in_pinned_bytes() { return pinned_bytes; }

// Devices.
cudaError_t cudaGetDeviceCount(int* count) {
  const char* visible = getenv("CUDA_VISIBLE_DEVICES");  // only an empty list counts
  *count = visible && !*visible ? 0 : DEVICES;
  OK;
}
cudaError_t cudaGetDevice(int* device) { *device = current; OK; }
cudaError_t cudaSetDevice(int device) {
  if (device >= DEVICES) return cudaErrorInvalidDevice;
  current = device;
  open_context();
  OK;
}
cudaError_t cudaDriverGetVersion(int* version) { *version = 13000; OK; }
cudaError_t cudaGetLastError() { OK; }
cudaError_t cudaPeekAtLastError() { OK; }
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* out, int device) {
  memset(out, 0, sizeof *out);
  strcpy(out->name, "Stand-in");
  out->major = 9;
  out->totalGlobalMem = 8ul << 30;
  out->multiProcessorCount = 8;
  out->warpSize = 32;
  out->maxThreadsPerBlock = 1024;
  out->maxThreadsPerMultiProcessor = 2048;
  for (int axis = 0; axis < 3; axis++) out->maxGridSize[axis] = 65535, out->maxThreadsDim[axis] = 1024;
  out->uuid.bytes[0] = device;
  OK;
}
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) { *value = 0; OK; }
cudaError_t cudaDeviceGetPCIBusId(char* id, int, int device) { sprintf(id, "0000:0%d:00.0", device); OK; }
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { *can = 0; OK; }
cudaError_t cudaDeviceGetStreamPriorityRange(int* low, int* high) { open_context(); *low = 0; *high = -5; OK; }
cudaError_t cudaDeviceSynchronize() {
  open_context();
  Place all;
  {
    Guard guard(lock);
    for (Stream* stream : streams)
      if (stream->device == current) all.follow(stream->end);
  }
  return await(all);
}

// Memory.
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) { open_context(); *free = *total = 8ul << 30; OK; }
cudaError_t cudaMalloc(void** out, size_t size) {
  Guard guard(lock);
  device_blocks[*out = (void*)(uintptr_t(new_memory(size)) | FAR)] = size;
  OK;
}
cudaError_t cudaFree(void* address) {
  open_context();
  Guard guard(lock);
  if (address) munmap(on_host(address), device_blocks.extract(address).mapped());
  OK;
}
cudaError_t cudaMallocAsync(void** out, size_t size, cudaStream_t) { return cudaMalloc(out, size); }
cudaError_t cudaFreeAsync(void* address, cudaStream_t) { return cudaFree(address); }
cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t* pool, int) { *pool = (cudaMemPool_t)8; OK; }
cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t, cudaMemPoolAttr, void*) { OK; }
cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t, cudaMemPoolAttr, void* value) { *(uint64_t*)value = 0; OK; }
cudaError_t cudaMemPoolTrimTo(cudaMemPool_t, size_t) { OK; }
cudaError_t cudaHostAlloc(void** out, size_t size, unsigned) {
  Guard guard(lock);
  pinned[(char*)(*out = new_memory(size))] = size;
  pinned_bytes += size;
  OK;
}
cudaError_t cudaFreeHost(void* address) {
  Guard guard(lock);
  size_t size = pinned.extract((char*)address).mapped();
  land_copies([&](LateCopy& copy) { return size_t(copy.to - (char*)address) < size; });
  pinned_bytes -= size;
  munmap(address, size);
  OK;
}
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* out, const void* address) {
  memset(out, 0, sizeof *out);
  out->type = is_pinned(address) ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered;
  if (uintptr_t(address) & FAR) out->type = cudaMemoryTypeDevice;
  out->device = current;
  OK;
}
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind, cudaStream_t handle) {
  Stream& stream = stream_of(handle);
  if (!(uintptr_t(to) & FAR) && !is_pinned(to)) await(stream.end);  // as for pageable memory
  Guard guard(lock);
  // This copy reads now, so an earlier one into its source cannot stay late.
  land_copies([&](LateCopy& copy) { return copy.to < (char*)from + size && from < copy.to + copy.bytes.size(); });
  if (is_pinned(to) && !has_passed(stream.end))
    late_copies.push_back({stream.end, (char*)to, std::string(on_host(from), size)});
  else
    memmove(on_host(to), on_host(from), size);
  OK;
}
cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  cudaMemcpyAsync(to, from, size, kind, 0);
  return await(stream_of(0).end);
}
cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size, cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, stream);
}
cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t) {
  open_context();
  memset(on_host(to), value, size);
  OK;
}

// Streams and events.
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* out, unsigned, int priority) {
  open_context();
  Guard guard(lock);
  *out = (cudaStream_t)streams.emplace_back(new Stream{{}, current, priority});
  OK;
}
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* out, unsigned flags) { return cudaStreamCreateWithPriority(out, flags, 0); }
cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) { *priority = stream_of(stream).priority; OK; }
cudaError_t cudaStreamQuery(cudaStream_t stream) { return query(stream_of(stream).end); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return await(stream_of(stream).end); }
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  Guard guard(lock);
  stream_of(stream).end.follow(((Event*)event)->place);
  OK;
}
cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  open_context();
  *status = cudaStreamCaptureStatusNone;
  OK;
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t, cudaStreamCaptureStatus* status, unsigned long long*, cudaGraph_t*,
                                     const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  *status = cudaStreamCaptureStatusNone;
  OK;
}
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { OK; }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* out, unsigned) {
  open_context();
  *out = (cudaEvent_t) new Event{{}, current};
  OK;
}
cudaError_t cudaEventCreate(cudaEvent_t* out) { return cudaEventCreateWithFlags(out, 0); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { delete (Event*)event; OK; }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  Guard guard(lock);
  Stream& stream = stream_of(handle);
  if (((Event*)event)->device != stream.device) return cudaErrorInvalidResourceHandle;
  ((Event*)event)->place = stream.end;
  OK;
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) { return cudaEventRecord(event, stream); }
cudaError_t cudaEventQuery(cudaEvent_t event) { return query(((Event*)event)->place); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return await(((Event*)event)->place); }
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) { *milliseconds = 1; OK; }

// Kernels.
static thread_local struct { dim3 grid, block; size_t shared; void* stream; } launch;
cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) { open_context(); OK; }
cudaError_t __cudaLaunchKernel(void*, dim3, dim3, void**, size_t, cudaStream_t) { open_context(); OK; }
cudaError_t __cudaGetKernel(void** kernel, const void* function) { *kernel = (void*)function; OK; }
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void* stream) {
  launch = {grid, block, shared, stream};
  return 0;
}
cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, void** stream) {
  *grid = launch.grid, *block = launch.block, *shared = launch.shared, *stream = launch.stream;
  OK;
}

// The driver.
constexpr int OUT_OF_MEMORY = 2, INVALID_CONTEXT = 201, NOT_SUPPORTED = 801;
struct IpcHandle { char path[64]; };

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (!*function) *function = (void*)+[] { return NOT_SUPPORTED; };
  if (result) *result = cudaDriverEntryPointSuccess;
  OK;
}
int cuInit(unsigned) { return 0; }
int cuDriverGetVersion(int* version) { return *version = 13000, 0; }
int cuDeviceGet(int* device, int index) { return *device = index, 0; }
int cuDeviceGetAttribute(int* value, int, int) { return *value = 0, 0; }
int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* is_active) {
  return *flags = 0, *is_active = contexts >> device & 1, 0;
}
int cuDevicePrimaryCtxRetain(long* context, int device) { return contexts |= 1 << device, *context = device + 1, 0; }
int cuCtxGetCurrent(long* context) { return *context = has_current_context ? current + 1 : 0, 0; }
int cuCtxSetCurrent(void*) { return has_current_context = true, 0; }
int cuCtxPushCurrent_v2(void*) { return 0; }
int cuCtxPopCurrent_v2(void**) { return 0; }
int cuGetErrorName(int, const char** name) { return *name = "CUDA_ERROR_UNKNOWN", 0; }
int cuGetErrorString(int, const char** text) { return *text = "unknown", 0; }

// Memory for IPC is a file, which the peer opens through /proc.
static int map_area(uintptr_t* out, int file) {
  if (file < 0) return INVALID_CONTEXT;
  Guard guard(lock);
  *out = uintptr_t(mmap(0, lseek(file, 0, SEEK_END), READ_WRITE, MAP_SHARED, file, 0)) | FAR;
  area_files[*out] = file;
  return 0;
}
int cuMemAlloc_v2(uintptr_t* out, size_t size) {
  int file = memfd_create("area", MFD_CLOEXEC);
  return ftruncate(file, size) ? OUT_OF_MEMORY : map_area(out, file);
}
int cuIpcGetMemHandle(IpcHandle* handle, uintptr_t address) {
  Guard guard(lock);
  snprintf(handle->path, sizeof handle->path, "/proc/%d/fd/%d", getpid(), area_files.at(address));
  return 0;
}
int cuIpcOpenMemHandle_v2(uintptr_t* out, IpcHandle handle, unsigned) {
  return map_area(out, open(handle.path, O_RDWR | O_CLOEXEC));
}
int cuIpcCloseMemHandle(uintptr_t address) {
  Guard guard(lock);
  int file = area_files.extract(address).mapped();
  return munmap(on_host((void*)address), lseek(file, 0, SEEK_END)) | close(file);
}

// NCCL. The ranks of a communicator count their calls in a file that its id names.
struct UniqueId { char name[128]; };
struct Calls { Counter collectives[MOST_RANKS], with_peer[MOST_RANKS][MOST_RANKS]; };
struct Comm { int size, rank; Calls* calls; };

static size_t bytes_of(size_t count, int type) {
  static int sizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
  return count * sizes[type];
}

// As NCCL's kernel does, this holds the stream until every rank has made the call.
static int collective(Comm* comm, cudaStream_t stream, const void* from, void* to, size_t size) {
  Guard guard(lock);
  long number = ++comm->calls->collectives[comm->rank];
  for (int rank = 0; rank < comm->size; rank++)
    stream_of(stream).end.counts[&comm->calls->collectives[rank]] = number;
  if (from && to) memmove(on_host(to), on_host(from), size);
  return 0;
}
static int transfer(Comm* comm, cudaStream_t stream, int peer) {
  Guard guard(lock);
  auto& counts = comm->calls->with_peer;
  stream_of(stream).end.counts[&counts[peer][comm->rank]] = ++counts[comm->rank][peer];
  return 0;
}

int ncclGetUniqueId(UniqueId* id) {
  static Counter made{0};
  *id = {};
  snprintf(id->name, sizeof id->name, "nccl-%d-%ld", getpid(), made++);
  return 0;
}
int ncclCommInitRankConfig(Comm** out, int size, UniqueId id, int rank, void*) {
  open_context();
  std::string path = std::string(getenv("CUDA_STAND_IN")) + "/" + id.name;
  int file = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  if (size > MOST_RANKS || file < 0 || ftruncate(file, sizeof(Calls))) return 1;
  *out = new Comm{size, rank, (Calls*)mmap(0, sizeof(Calls), READ_WRITE, MAP_SHARED, file, 0)};
  return close(file);
}
int ncclCommInitRank(Comm** out, int size, UniqueId id, int rank) { return ncclCommInitRankConfig(out, size, id, rank, 0); }
int ncclCommSplit(Comm*, int, int, Comm**, void*) { return 5; }  // invalid usage; mpirpc never splits
int ncclCommGetAsyncError(Comm*, int* error) { return *error = 0; }
int ncclCommCount(Comm* comm, int* size) { return *size = comm->size, 0; }
int ncclCommUserRank(Comm* comm, int* rank) { return *rank = comm->rank, 0; }
int ncclCommAbort(Comm*) { return 0; }
int ncclCommFinalize(Comm*) { return 0; }
int ncclCommDestroy(Comm*) { return 0; }
int ncclCommRegister(Comm*, void*, size_t, void**) { return 0; }
int ncclGroupStart() { return 0; }
int ncclGroupEnd() { return 0; }
int ncclRedOpCreatePreMulSum(int* op) { return *op = 5, 0; }
int ncclRedOpDestroy() { return 0; }
int ncclAllReduce(const void* from, void* to, size_t count, int type, int, Comm* comm, cudaStream_t stream) {
  return collective(comm, stream, from, to, bytes_of(count, type));
}
int ncclReduce(const void* from, void* to, size_t count, int type, int, int, Comm* comm, cudaStream_t stream) {
  return collective(comm, stream, from, to, bytes_of(count, type));
}
int ncclBroadcast(const void* from, void* to, size_t count, int type, int, Comm* comm, cudaStream_t stream) {
  return collective(comm, stream, from, to, bytes_of(count, type));
}
int ncclBcast(void*, size_t, int, int, Comm* comm, cudaStream_t stream) { return collective(comm, stream, 0, 0, 0); }
int ncclGather(const void*, void*, size_t, int, int, Comm* comm, cudaStream_t stream) {
  return collective(comm, stream, 0, 0, 0);
}
int ncclReduceScatter(const void* from, void* to, size_t count, int type, int, Comm* comm, cudaStream_t stream) {
  size_t size = bytes_of(count, type);
  return collective(comm, stream, (char*)from + comm->rank * size, to, size);
}
int ncclAllGather(const void* from, void* to, size_t count, int type, Comm* comm, cudaStream_t stream) {
  size_t size = bytes_of(count, type);
  for (int rank = 0; rank < comm->size; rank++) memmove(on_host(to) + rank * size, on_host(from), size);
  return collective(comm, stream, 0, 0, 0);
}
int ncclAlltoAll(const void* from, void* to, size_t count, int type, Comm* comm, cudaStream_t stream) {
  return collective(comm, stream, from, to, comm->size * bytes_of(count, type));
}
int ncclSend(const void*, size_t, int, int peer, Comm* comm, cudaStream_t stream) { return transfer(comm, stream, peer); }
int ncclRecv(void*, size_t, int, int peer, Comm* comm, cudaStream_t stream) { return transfer(comm, stream, peer); }

}  // extern "C"

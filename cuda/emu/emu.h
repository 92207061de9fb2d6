/* SPDX-License-Identifier: Apache-2.0 */
/*
 * What the emulator's files share.
 *
 * One lock, emu.lock, guards every record. Each entry point takes it through EMU_ENTER(), and the
 * functions here expect it held unless they say otherwise. It is dropped for all that is slow:
 * moving bytes, freeing pages, sleeping and calling back. The comment of a function that can drop
 * it says "may unlock".
 *
 * The daemon is the server of its mount's emulated GPUs, and other programs are its clients; see
 * machine.h.
 */
#ifndef GM_CUDA_EMU_EMU_H
#define GM_CUDA_EMU_EMU_H

#include <pthread.h>
#include <stdbool.h>
#include <sys/queue.h>

#include "cuda/emu/control.h"
#include "cuda/emu/kernel.h"
#include "cuda/emu/stand_ins.h"

/* clang-format off */
#pragma GCC visibility push(default)
#define EMU_DECLARE_CUDA(name, parameters) CUresult name parameters;
#define EMU_DECLARE_NVML(name, parameters) nvmlReturn_t name parameters;
GM_CUDA_FUNCTIONS(EMU_DECLARE_CUDA)
GM_CUDA_PROGRAM_FUNCTIONS(EMU_DECLARE_CUDA)
GM_CUDA_LOOKUP_FUNCTIONS(EMU_DECLARE_CUDA)
GM_CUDA_COMPUTE_FUNCTIONS(EMU_DECLARE_CUDA)
GM_CUDA_PER_THREAD_FUNCTIONS(EMU_DECLARE_CUDA)
EMU_STAND_INS(EMU_DECLARE_CUDA)
GM_NVML_FUNCTIONS(EMU_DECLARE_NVML)
GM_NVML_PROGRAM_FUNCTIONS(EMU_DECLARE_NVML)
void gpumem_emu_touch(CUdeviceptr address, unsigned char value);
int gpumem_emu_host_pointers(void);
void gpumem_emu_preset(const char *settings);
const char *gpumem_emu_share(void);
void gpumem_emu_catch_errors(char *text, size_t size);
#pragma GCC visibility pop
/* clang-format on */

#define EMU_VERSION 13000
#define EMU_HUGE_PAGE ((size_t)2 << 20)
#define EMU_NS_PER_SECOND 1000000000
#define EMU_UUID_TEXT 41
#define EMU_RDMA_BROKEN 2
#define EMU_SEALS (F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL)
#define EMU_MAX_PROCESSES 256
#define EMU_MAX_COST ((int64_t)60000000 * 1000)
#define EMU_MAX_SLOWDOWN 10000
#define EMU_COUNT(array) (sizeof(array) / sizeof((array)[0]))

/* In both modes, a device address is an address in the process's own address space. */
static inline char *emu_pointer(uint64_t address)
{
	return (char *)(uintptr_t)address; /* NOLINT(performance-no-int-to-ptr) */
}

static inline uint64_t emu_round_up(uint64_t value, uint64_t unit)
{
	return (value + unit - 1) / unit * unit;
}

/* Each cost is stored in thousandths of the unit that a costs file uses for it. */
enum emu_cost {
	EMU_COST_INIT,
	EMU_COST_CONTEXT,
	EMU_COST_CONTEXT_RELEASE,
	EMU_COST_CREATE, /* CREATE to IMPORT are costs per handle */
	EMU_COST_MAP,
	EMU_COST_SET_ACCESS,
	EMU_COST_UNMAP,
	EMU_COST_RELEASE,
	EMU_COST_EXPORT,
	EMU_COST_IMPORT,
	EMU_COST_REGISTER,
	EMU_COST_UNREGISTER,
	EMU_COST_SUBMIT,
	EMU_COST_UPLOAD,
	EMU_COST_DOWNLOAD,
	EMU_COSTS
};

/** struct emu_charge - an amount of a device's memory that counts against this process. */
struct emu_charge {
	struct emu_device *device;
	uint64_t bytes;
	bool context;
	const int *fd; /* the memory's memfd, if it can be exported */

	/* For client.c */
	void *token;
	uint64_t filed_with; /* the machine whose host watches that memfd */
	LIST_ENTRY(emu_charge) link;
};

/** struct emu_device - a GPU and its primary context. That CUcontext points to one. */
struct emu_device {
	/* Fixed once the settings are read */
	int index; /* among all emulated devices */
	int ordinal; /* in this process, or -1 if hidden */
	int64_t memory, context_memory, sms, compute_mode, vmm, exports, outlives, rdma, peer_group;
	int64_t numa_node, pci_domain, pci_bus, mig, integrated, page_cache;
	struct gm_emu_device *control;

	uint64_t used; /* bytes that this process has allocated */
	CUresult sticky;
	unsigned int copying; /* threads that are copying right now */
	uint64_t link_free[GM_EMU_DIRECTIONS]; /* when the work booked in each direction ends */

	unsigned int retains;
	bool active; /* retained, and not reset since */
	bool closing;
	struct emu_charge context_charge;
	uint64_t peers_enabled; /* a bit for each device's index */
	struct emu_stream *legacy;
	uint64_t default_pool, pool; /* ids */
	LIST_HEAD(, emu_event) events;
	LIST_HEAD(, emu_registration) registrations;
	LIST_HEAD(, emu_reservation) allocations;
};

struct emu {
	pthread_mutex_t lock;
	pthread_cond_t quiet; /* signalled when part of a copy ends or a context closes */
	uint64_t clock; /* orders submissions, mappings and registrations */
	LIST_HEAD(, emu_stream) streams;
	unsigned int handles, mappings, registrations; /* for the report at exit */
	unsigned int captures; /* how many streams are capturing */
	atomic_bool started, forked;
	bool serving; /* other processes share this one's devices */
	_Atomic int64_t costs[EMU_COSTS], slowdown; /* all 0 unless costs are modelled */

	/* Fixed once the settings are read */
	bool strict;
	size_t page, granularity, inline_bytes;
	struct gm_emu_control *control;
	int device_count, visible_count;
	struct emu_device devices[GM_EMU_MAX_DEVICES];
	struct emu_device *visible[GM_EMU_MAX_DEVICES];
};

extern struct emu emu;
extern __thread bool emu_in_callback;
extern __thread bool emu_default_per_thread; /* inside a _ptsz or _ptds call */

/* driver.c */

/** EMU_ENTER() - count the call, fail it if a test asks, and hold the lock until the scope ends. */
#define EMU_ENTER(name)                                                                  \
	CUresult entered __attribute__((cleanup(emu_leave))) = emu_enter(GM_EMU_##name); \
	if (entered)                                                                     \
	return entered

/** EMU_ENTER_WORK() - EMU_ENTER() for a call that queues work on device memory. */
#define EMU_ENTER_WORK(name) \
	EMU_ENTER(name);     \
	if (emu_touch.size)  \
	return emu_touch_submit()

CUresult emu_enter(enum gm_emu_call call);
void emu_leave(const CUresult *entered);
void emu_lock(void);
void emu_unlock(void);
/** emu_count() - count one @call. Return: the error that a test has injected for it, if any. */
CUresult emu_count(enum gm_emu_call call);
/** emu_violation() - count a broken @rule, and in strict mode print it. Needs no lock. */
void emu_violation(CUresult code, const char *rule);
/** emu_thread_start() - a detached thread that takes no signals. Return: 0 or an errno. */
int emu_thread_start(void *(*body)(void *data), void *data);
uint64_t emu_now(void);
/** emu_sleep_until() - sleep until @deadline. Call it without the lock. */
void emu_sleep_until(uint64_t deadline);

static inline CUresult emu_refuse(CUresult code, const char *rule)
{
	emu_violation(code, rule);
	return code;
}

static inline CUresult emu_invalid(const char *rule)
{
	return emu_refuse(CUDA_ERROR_INVALID_VALUE, rule);
}

/* errors.c */

bool emu_error_is_sticky(CUresult code);

/* settings.c */

/**
 * emu_settings_read() - read the environment, once. Call it without the lock. It prints any error,
 * and can be called again after a failure.
 */
bool emu_settings_read(void);
/** emu_complain() - report a bad setting, on stderr unless it is caught. Return: false. */
__attribute__((format(printf, 1, 2))) bool emu_complain(const char *format, ...);

/* cost_table.c */

/** emu_cost_table_read() - load "h100", or the file @source. Errors go to emu_complain(). */
bool emu_cost_table_read(const char *source, int64_t costs[EMU_COSTS]);

/* costs.c */

/** emu_cost_begin() - note that a call starts. Needs no lock, and nor does emu_cost_due(). */
void emu_cost_begin(void);
void emu_cost_add(enum emu_cost cost);
void emu_cost_add_bytes(enum emu_cost cost, size_t bytes);
/** emu_cost_due() - when this thread's call may return; in the past if it has no cost. */
uint64_t emu_cost_due(void);
/** emu_cost_bandwidth() - the modelled link's bytes a second, or 0 for no limit. */
double emu_cost_bandwidth(enum gm_emu_direction direction);
/** emu_cost_measure_slowdown() - time a copy to choose the factor. Return: 0 if out of memory. */
int64_t emu_cost_measure_slowdown(const int64_t costs[EMU_COSTS]);

/* usage.c: what clients have allocated. Only a server has any. */

/** emu_usage_total() - the bytes of @device that clients have allocated. */
uint64_t emu_usage_total(const struct emu_device *device);
/**
 * emu_usage_processes() - list this process and its clients, if they have a context on the device.
 * Return: how many.
 */
unsigned int emu_usage_processes(const struct emu_device *device,
				 nvmlProcessInfo_t list[EMU_MAX_PROCESSES]);

static inline nvmlProcessInfo_t emu_process(uint64_t pid, uint64_t bytes)
{
	/* An instance ID of all ones means that the GPU is not partitioned with MIG. */
	return (nvmlProcessInfo_t){ (unsigned int)pid, bytes, UINT32_MAX, UINT32_MAX };
}

/*
 * client.c: these keep the lock while they wait for the server. With none, every charge succeeds.
 */

/** emu_client_join() - move this process's charges to the machine @number, or with 0 to none. */
void emu_client_join(uint64_t number);
bool emu_client_charge(struct emu_charge *charge);
void emu_client_refund(struct emu_charge *charge);
/** emu_client_follows_file() - whether the server keeps @charge while the memory exists. */
bool emu_client_follows_file(const struct emu_charge *charge);
/** emu_client_room() - the server's emu_device_room(), or UINT64_MAX. */
uint64_t emu_client_room(const struct emu_device *device);
/** emu_client_processes() - the server's emu_usage_processes(), or else this process's. */
unsigned int emu_client_processes(const struct emu_device *device,
				  nvmlProcessInfo_t list[EMU_MAX_PROCESSES]);

/* lookup.c: looking up an id that is stale, invalid or of another kind finds nothing. */

enum emu_id_kind {
	EMU_ID_MEMORY = 1,
	EMU_ID_STREAM,
	EMU_ID_EVENT,
	EMU_ID_CONTEXT, /* the object is its legacy stream */
	EMU_ID_GRAPH,
	EMU_ID_INSTANCE,
	EMU_ID_POOL,
};

/** emu_id_add() - Return: 0 if the host is out of memory. */
uint64_t emu_id_add(enum emu_id_kind kind, void *object);
void *emu_id_find(enum emu_id_kind kind, uint64_t id);
void emu_id_remove(uint64_t id);

/** struct emu_span - an address range: the first member of any record that is found by address. */
struct emu_span {
	uint64_t start, size;
};

bool emu_span_add(void **tree, struct emu_span *span);
/** emu_span_find() - any member that overlaps the range, or NULL. */
void *emu_span_find(void *const *tree, uint64_t start, uint64_t size);
void emu_span_remove(void **tree, struct emu_span *span);

static inline bool emu_span_holds(const struct emu_span *span, uint64_t start, uint64_t size)
{
	return start >= span->start && size <= span->size &&
	       start - span->start <= span->size - size;
}

/* device.c */

CUresult emu_device_find(CUdevice ordinal, struct emu_device **device);
/** emu_device_lost() - its sticky error, if any. */
CUresult emu_device_lost(struct emu_device *device);
/**
 * emu_device_check() - emu_device_lost(), but if the device is lost it first waits for running
 * copies, and may unlock.
 */
CUresult emu_device_check(struct emu_device *device);
bool emu_device_reaches(const struct emu_device *device, const struct emu_device *other);
void emu_device_uuid(const struct emu_device *device, char text[EMU_UUID_TEXT]);
/** emu_device_free() - the free memory that the driver reports. May unlock. */
uint64_t emu_device_free(struct emu_device *device);
/** emu_device_room() - the free memory to report, counting only this process and its clients. */
uint64_t emu_device_room(const struct emu_device *device);
/** emu_device_fits() - whether @bytes can be allocated. Unlike the above, counts hidden_bytes. */
bool emu_device_fits(const struct emu_device *device, uint64_t bytes);
/** emu_device_charge() - count the memory as used, if it fits. @charge must not move afterwards. */
bool emu_device_charge(struct emu_charge *charge);
void emu_device_refund(struct emu_charge *charge);

/* context.c */

/** emu_context_find() - the device of a live and healthy @context. */
CUresult emu_context_find(CUcontext context, struct emu_device **device);
/** emu_context_current() - emu_context_find() for the calling thread's current context. */
CUresult emu_context_current(struct emu_device **device);
/** emu_context_top() - the calling thread's current context, unchecked. */
CUcontext emu_context_top(void);
/** emu_context_legacy() - the legacy stream of a live @context. */
struct emu_stream *emu_context_legacy(CUcontext context);

/* memory.c */

/** struct emu_memory - physical memory: a memfd, kept by one handle and any mappings. */
struct emu_memory {
	struct emu_device *device;
	size_t size;
	int fd; /* -1 once the handle is gone, unless it can be exported */
	unsigned int refs;
	uint64_t id; /* of the handle, which is to be released @retains times */
	unsigned int retains;
	bool exportable, exported, imported;
	bool inherited; /* imported by a server, and counted in its device's @used */
	bool refuses_access; /* made with an RDMA flag that the device only claims to support */
	struct emu_charge charge; /* its device is NULL if this process is not charged */
	char *view; /* strict mode: the emulator's private mapping, for copies */
	SLIST_ENTRY(emu_memory) link; /* listed while only other processes use it */
	pthread_mutex_t warming; /* taken without emu.lock */
	atomic_uchar heat[]; /* for each huge page; see pages.c */
};

/** emu_memory_file() - a sealed memfd, or -1. Needs no lock. */
int emu_memory_file(off_t size);
/** emu_memory_create() - may unlock. */
CUresult emu_memory_create(struct emu_device *device, size_t size, bool exportable,
			   struct emu_memory **memory);
/** emu_memory_adopt() - another process's memory, or NULL. It takes @fd in either case. */
struct emu_memory *emu_memory_adopt(struct emu_device *device, size_t size, int fd);
CUresult emu_memory_find(CUmemGenericAllocationHandle handle, struct emu_memory **memory);
/** emu_memory_put() - may unlock. */
void emu_memory_put(struct emu_memory *memory);
/** emu_memory_reap() - free exported memory that no importer uses any longer. May unlock. */
void emu_memory_reap(void);

/* pages.c: call these without the lock. */

/** struct emu_place - the CPU address of a byte. @memory is NULL for host memory. */
struct emu_place {
	struct emu_memory *memory;
	char *base;
	size_t offset;
};

/** emu_pages_reserve() - inaccessible address space, at @hint if that is free; NULL if none. */
char *emu_pages_reserve(size_t size, size_t alignment, uint64_t hint);
void emu_pages_warm(const struct emu_place *place, size_t size);
void emu_pages_copy(const struct emu_place *to, const struct emu_place *from, size_t size);
void emu_pages_fill(const struct emu_place *to, unsigned char value, size_t size);

/* mapping.c */

struct emu_reservation {
	struct emu_span span;
	struct emu_device *owner; /* only for cuMemAlloc(), as is all that follows */
	size_t requested;
	CUcontext context; /* NULL if it is from a pool */
	CUmemoryPool pool;
	bool captured; /* it belongs to a graph */
	LIST_ENTRY(emu_reservation) link;
};

struct emu_mapping {
	struct emu_span span;
	struct emu_reservation *reservation;
	struct emu_memory *memory;
	uint64_t born; /* by emu.clock */
	uint64_t readers, writers; /* a bit for each device's index */
	unsigned int users; /* threads that are copying it right now */
};

/** emu_reservation_create() - may unlock, and so may emu_reservation_destroy(). */
struct emu_reservation *emu_reservation_create(size_t size, size_t alignment, uint64_t hint);
void emu_reservation_destroy(struct emu_reservation *reservation);
CUresult emu_mapping_create(struct emu_reservation *reservation, uint64_t address,
			    struct emu_memory *memory, struct emu_mapping **result);
/** emu_mapping_destroy() - may unlock. */
void emu_mapping_destroy(struct emu_mapping *mapping);
struct emu_mapping *emu_mapping_find(uint64_t address);
/** emu_mapping_grant() - may unlock if it takes access away. */
CUresult emu_mapping_grant(struct emu_mapping *mapping, uint64_t readers, uint64_t writers);
bool emu_mapping_allows(const struct emu_mapping *mapping, const struct emu_device *device,
			bool write);

/* alloc.c */

/** emu_alloc_create() - cuMemAlloc() on @device. May unlock, as may the next three. */
CUresult emu_alloc_create(struct emu_device *device, size_t size, CUdeviceptr *address);
/** emu_alloc_map() - give @memory an address of its own, and drop the caller's reference. */
CUresult emu_alloc_map(struct emu_memory *memory, size_t requested, CUdeviceptr *address);
CUresult emu_alloc_drain_and_free(CUdeviceptr address);
void emu_alloc_free(struct emu_reservation *allocation);

static inline bool emu_alloc_is_plain(const struct emu_reservation *reservation)
{
	return reservation->context;
}

/* host.c */

struct emu_registration {
	struct emu_span span;
	struct emu_device *owner; /* the context that it ends with, even if it is portable */
	uint64_t born; /* by emu.clock */
	unsigned int users; /* threads that are copying it right now */
	bool portable, allocated;
	LIST_ENTRY(emu_registration) link;
};

struct emu_registration *emu_host_find(uint64_t address, size_t size);
/** emu_host_forget() - may unlock. */
void emu_host_forget(struct emu_registration *registration);

/* pinnable.c */

/** emu_pinnable_check() - why the kernel would not pin a range, or NULL. Needs no lock. */
const char *emu_pinnable_check(uint64_t start, size_t size);

/* queue.c */

/** struct emu_point - a position in a stream, which it references. All zeros: already passed. */
struct emu_point {
	struct emu_stream *stream;
	uint64_t position;
	uint64_t deadline; /* when the link finishes all earlier work, or 0 */
};

struct emu_copy {
	enum gm_emu_direction direction;
	uint64_t to, from;
	size_t size;
	unsigned char value; /* of a fill */
	bool pinned; /* the host side is registered */
	void *staged; /* the driver's own copy of a pageable source; freed with the work */
	CUresult fault; /* a sticky error to raise instead */
};

struct emu_work {
	enum {
		EMU_WORK_COPY,
		EMU_WORK_WAIT,
		EMU_WORK_CALL,
		EMU_WORK_KERNEL,
	} kind;
	uint64_t born; /* by emu.clock */
	struct emu_copy copy;
	struct emu_point after;
	CUhostFn function;
	void *data;
	const struct gm_emu_kernel *kernel;
	uint64_t arguments[GM_EMU_MAX_ARGUMENTS];
	uint64_t deadline; /* for a host function: the earliest time to run it */
	STAILQ_ENTRY(emu_work) link;
};

struct emu_stream {
	struct emu_device *device;
	CUcontext context;
	uint64_t id; /* 0 for the legacy stream, and once destroyed */
	unsigned int refs;
	bool blocking; /* ordered with the legacy stream */
	bool per_thread;
	bool running; /* some thread runs the head of the queue */
	bool has_worker, closed;
	bool polled; /* strict mode: a query has been told "not ready" */
	CUresult error; /* from a failed copy, until it is reported */
	uint64_t submitted, completed;
	uint64_t due; /* the worker runs up to this position without being asked */
	uint64_t deadline;
	struct {
		CUstreamCaptureStatus status;
		CUstreamCaptureMode mode;
		pthread_t thread;
		uint64_t graph;
		bool owns_graph;
	} capture;
	STAILQ_HEAD(, emu_work) queue;
	pthread_cond_t progress, wake;
	LIST_ENTRY(emu_stream) link;
};

struct emu_stream *emu_queue_create(struct emu_device *device, CUcontext context, bool blocking);
/** emu_queue_close() - drop the creator's reference. Queued work still runs. */
void emu_queue_close(struct emu_stream *stream);
/** emu_queue_add() - queue a copy of @work. May unlock, to do a small copy at once. */
CUresult emu_queue_add(struct emu_stream *stream, const struct emu_work *work);
/** emu_queue_drain() - wait for what is now queued in @context, or with NULL in any. May unlock. */
void emu_queue_drain(struct emu_device *device, CUcontext context);

/** emu_point_get() - the position after the last work now queued on @stream. */
struct emu_point emu_point_get(struct emu_stream *stream);
struct emu_point emu_point_copy(const struct emu_point *point);
void emu_point_put(struct emu_point *point);
/** emu_point_wait() - wait for @point. May unlock, so no other thread may share @point. */
void emu_point_wait(const struct emu_point *point);
/** emu_point_poll() - whether @point has passed. May unlock. @first: this is the first poll. */
bool emu_point_poll(const struct emu_point *point, bool first);

/* stream.c */

/** emu_stream_find() - look up a stream. It needs a current context, for the default stream too. */
CUresult emu_stream_find(CUstream handle, struct emu_stream **stream);
/** emu_stream_use() - emu_stream_find() for queuing or waiting, which a capture may forbid. */
CUresult emu_stream_use(CUstream handle, struct emu_stream **stream);
bool emu_stream_is_legacy(CUstream handle);
/** emu_stream_of_thread() - the stream that @handle means in a _ptsz (per-thread stream) call. */
CUstream emu_stream_of_thread(CUstream handle);
/** emu_stream_join() - add the implicit waits between the legacy stream and blocking streams. */
CUresult emu_stream_join(struct emu_stream *stream);
CUresult emu_stream_follow(struct emu_stream *stream, const struct emu_point *point);
/** emu_stream_wait() - wait for @end and drop it. Return: any pending error. May unlock. */
CUresult emu_stream_wait(struct emu_point *end);

/* capture.c: when one of these refuses a call, it also invalidates the captures responsible. */

/** emu_capture_admit() - refuse @call if it may wait and a capture's mode forbids that here. */
CUresult emu_capture_admit(enum gm_emu_call call);
/** emu_capture_check_device() - refuse to wait for a device while one of its streams captures. */
CUresult emu_capture_check_device(const struct emu_device *device);
/** emu_capture_check_stream() - refuse, with @code, to wait for a capturing stream or its event. */
CUresult emu_capture_check_stream(struct emu_stream *stream, CUresult code);
/** emu_capture_check_legacy() - refuse the legacy stream while a blocking stream captures. */
CUresult emu_capture_check_legacy(const struct emu_device *device);
/** emu_capture_end() - Return: whether @stream had a capture that was spoiled. It drops the graph.
 */
bool emu_capture_end(struct emu_stream *stream);

/* copy.c */

/** emu_copy_submit() - check @copy and queue it. May unlock. */
CUresult emu_copy_submit(struct emu_copy copy, CUstream handle, bool blocking);

/* stand_ins.c */

extern __thread struct emu_copy emu_touch; /* see GM_EMU_TOUCH; its size is 0 if there is none */
CUresult emu_touch_submit(void);

/* kernel.c */

/** emu_kernel_run() - run a kernel whose turn has come. May unlock. */
void emu_kernel_run(struct emu_device *device, const struct emu_work *work);

/* graph.c */

CUresult emu_graph_create(uint64_t *id);
CUresult emu_graph_append(uint64_t id, const struct emu_work *work);
CUresult emu_graph_destroy(uint64_t id);

/* event.c */

struct emu_event {
	struct emu_device *device;
	uint64_t id;
	struct emu_point point;
	CUresult error;
	bool polled; /* strict mode: a query has been told "not ready" */
	bool captured; /* @point is in a graph, so it never passes */
	LIST_ENTRY(emu_event) link;
};

void emu_event_destroy(struct emu_event *event);

/* engine.c */

/** emu_engine_run() - do a copy whose turn has come. May unlock. */
void emu_engine_run(struct emu_device *device, const struct emu_work *work);
/** emu_engine_book() - reserve time on the link for a copy, and extend the stream's deadline. */
void emu_engine_book(struct emu_stream *stream, const struct emu_copy *copy);
/** emu_engine_conflict() - whether the order of two copies decides their outcome. */
bool emu_engine_conflict(const struct emu_copy *a, const struct emu_copy *b);

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/* What the files of the CUDA back end share. common/lock.h has the order of their locks. */
#ifndef GM_CUDA_INTERNAL_H
#define GM_CUDA_INTERNAL_H

#include <errno.h>
#include <sched.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <sys/queue.h>

#include "common/lock.h"
#include "cuda/driver.h"
#include "cuda/gpus.h"
#include "cuda/nvml.h"

#define GM_MAX_COPY_STREAMS 4

/* For a lock that every copy takes briefly: a thread spins on it a little before it sleeps. */
#define GM_ADAPTIVE_MUTEX(rank)                             \
	{                                                   \
		PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP, rank \
	}

enum gm_direction {
	GM_TO_DEVICE,
	GM_TO_HOST,
	GM_DIRECTIONS,
};

/* Indices of gm_gpu.streams */
enum {
	GM_STREAM_DEVICE, /* moves and zeroing */
	GM_STREAM_SWAP, /* + direction */
	GM_STREAM_IO = GM_STREAM_SWAP + GM_DIRECTIONS, /* + GM_DIRECTIONS * lane + direction */
	GM_MAX_STREAMS = GM_STREAM_IO + GM_DIRECTIONS * GM_MAX_COPY_STREAMS,
};

/* Whether memory is made with the RDMA flag. See memory.c. */
enum gm_rdma {
	GM_RDMA_OFF,
	GM_RDMA_UNTRIED,
	GM_RDMA_WORKS,
};

struct gm_pump;

struct gm_cuda {
	struct gm_driver driver;
	struct gm_cuda_info info;
	struct gm_nvml *nvml; /* NULL where there is none */
	struct gm_gpu *gpus;
	unsigned int copy_streams;
	bool sync_copies;
	char fallback[256];

	/* Read-locked while a copy relies on a registration; write-locked to close a GPU. */
	struct gm_rwlock pin_lock;
};

struct gm_stream {
	CUstream handle;
	struct gm_mutex lock; /* keeps a copy and its event together */
};

struct gm_fence {
	TAILQ_ENTRY(gm_fence) link; /* in the pool, or in a pump's queue */
	enum {
		GM_ROUTE_DONE,
		GM_ROUTE_STREAM,
		GM_ROUTE_PUMP,
	} route;

	/* GM_ROUTE_STREAM */
	CUevent event; /* made at first use, and pooled with the fence */
	struct gm_stream *stream;

	/* GM_ROUTE_PUMP: only the pump's thread touches these until it posts @finished. */
	struct gm_transfer transfer; /* what is left to issue */
	struct gm_fence *next,
		*last; /* the request's later transfers; @last is kept by the first */
	bool urgent;
	unsigned int chunks; /* in flight */
	int error;
	sem_t finished;
};

TAILQ_HEAD(gm_fences, gm_fence);

struct gm_gpu {
	struct gm_cuda *cuda;
	const struct gm_driver *driver;
	struct gm_gpu_info info;
	unsigned int *peers;
	CUdevice device;
	CUmemAllocationProp allocation; /* without the RDMA flag */
	_Atomic enum gm_rdma rdma;
	cpu_set_t cpus; /* the nearest; empty if unknown */

	struct gm_mutex lock;
	unsigned int opens; /* lock */
	uint64_t last_free; /* lock */

	/* Constant while the GPU is open. */
	CUcontext context;
	uint64_t epoch; /* tells this context from every other that the process has had */
	struct gm_stream streams[GM_MAX_STREAMS];
	struct gm_pump *pumps[GM_DIRECTIONS];

	atomic_bool ready; /* the streams exist; cleared with pin_lock held exclusively */
	atomic_bool lost;
	_Atomic uint64_t context_us;
	atomic_uint next_lane[GM_DIRECTIONS];
	_Atomic uint64_t granted; /* the address of the peer's memory that it last got access to */
	double link_rate[GM_DIRECTIONS]; /* bytes a second; each pump's own, kept across a close */

	struct gm_mutex pool_lock;
	struct gm_fences pool;

	struct gm_mutex pins_lock;
	LIST_HEAD(, gm_pin) pins; /* registered in this context */

	struct gm_mutex error_lock;
	char error[128];
};

/* context.c */

/** gm_gpu_fail() - note a failed call. Return: -ENODEV, -ENOMEM for any shortage, or -EIO. */
int gm_gpu_fail(struct gm_gpu *gpu, const char *call, CUresult code);

/** gm_gpu_lose() - note a failed call that ends the GPU's use, whatever its code. */
void gm_gpu_lose(struct gm_gpu *gpu, const char *call, CUresult code);

static inline int gm_gpu_check(struct gm_gpu *gpu, const char *call, CUresult code)
{
	return code == CUDA_SUCCESS ? 0 : gm_gpu_fail(gpu, call, code);
}

/** gm_call() - call the driver for @gpu. Return: 0, or as gm_gpu_fail(). */
#define gm_call(gpu, name, ...) gm_gpu_check(gpu, #name, (gpu)->driver->name(__VA_ARGS__))

/**
 * gm_undo() - like gm_call(), where the caller has nobody to hand a failure to. It tries twice,
 * because a call may fail only to deliver an earlier one's error. It does not after a sticky error:
 * that would come again, and the first call may have freed what it was given.
 */
#define gm_undo(gpu, name, ...)                                                                \
	({                                                                                     \
		CUresult first = (gpu)->driver->name(__VA_ARGS__);                             \
		int undone = gm_gpu_check(gpu, #name, first);                                  \
		undone && !gm_driver_sticky(first) ? gm_call(gpu, name, __VA_ARGS__) : undone; \
	})

/** gm_on_device() - @error, of a call that can be short only of device memory. */
static inline int gm_on_device(int error)
{
	return error == -ENOMEM ? -ENOSPC : error;
}

/** gm_gpu_enter() - make an open GPU's context this thread's. Return: -ENODEV if it is lost. */
int gm_gpu_enter(struct gm_gpu *gpu);

/** gm_gpu_enter_to_undo() - the same for tidying up, which goes on whatever happens. */
void gm_gpu_enter_to_undo(struct gm_gpu *gpu);

int gm_gpu_open(struct gm_gpu *gpu);
void gm_gpu_close(struct gm_gpu *gpu);
int gm_gpu_free_bytes(struct gm_gpu *gpu, uint64_t *bytes);

/* discover.c */

/** gm_gpus_discover() - fill in cuda->gpus. Call gm_gpus_free() whatever it returns. */
int gm_gpus_discover(struct gm_cuda *cuda, unsigned int count, char *why, size_t why_size);
void gm_gpus_free(struct gm_cuda *cuda);
bool gm_gpu_reaches(struct gm_gpu *gpu, struct gm_gpu *source);

/* memory.c */

int gm_memory_create(struct gm_gpu *gpu, uint64_t size, struct gm_memory *memory);
int gm_memory_import(struct gm_gpu *gpu, int fd, uint64_t size, struct gm_memory *memory);
int gm_memory_release(struct gm_gpu *gpu, struct gm_memory *memory);
int gm_memory_export(struct gm_gpu *gpu, const struct gm_memory *memory, int *fd);

/** gm_memory_grant() - let @reader read a peer's memory, until that is released. */
int gm_memory_grant(struct gm_gpu *reader, const struct gm_memory *memory);

/* host.c */

/**
 * gm_host_enter() - pin the part of @host that @data lies in if it can be, in the current context,
 * and keep it so until gm_host_leave(), which must follow whatever the result.
 *
 * Return: whether the GPU may copy to and from that part directly.
 */
bool gm_host_enter(struct gm_gpu *gpu, struct gm_host *host, const char *data);
void gm_host_leave(struct gm_gpu *gpu);

/** gm_host_part_left() - the bytes from @data to the end of its part, which no copy may cross. */
size_t gm_host_part_left(const struct gm_host *host, const char *data);

bool gm_host_prepare(struct gm_gpu *gpu, struct gm_host *host);
void gm_host_forget(struct gm_gpu *any, struct gm_host *host);

/** gm_host_withdraw() - end the registrations of a GPU that is closing, and clear gpu->ready. */
void gm_host_withdraw(struct gm_gpu *gpu);

/* copy.c */

int gm_gpu_submit(struct gm_gpu *gpu, const struct gm_transfer *transfer, struct gm_fence **fence);
int gm_gpu_finish(struct gm_gpu *gpu, struct gm_fence *fence, bool wait);
void gm_copy_free_pool(struct gm_gpu *gpu);

/* stream.c: none of these returns an error while its copy can still touch memory. */

/** gm_stream_copy() - queue @copy, whose host side is pinned, and *@event (made if NULL). */
int gm_stream_copy(struct gm_gpu *gpu, struct gm_stream *stream, const struct gm_transfer *copy,
		   CUevent *event);

/** gm_stream_await() - the outcome of the copy before @event, or without @wait perhaps -EAGAIN. */
int gm_stream_await(struct gm_gpu *gpu, struct gm_stream *stream, CUevent event, bool wait);

/** gm_stream_drain() - return once nothing that was queued can touch memory. */
void gm_stream_drain(struct gm_gpu *gpu, struct gm_stream *stream);

/* pump.c */

int gm_pump_start(struct gm_gpu *gpu, enum gm_direction direction, struct gm_pump **pump);

/** gm_pump_stop() - finish what is queued, and free @pump. NULL is fine. */
void gm_pump_stop(struct gm_pump *pump);

/** gm_pump_add() - queue fence->transfer behind its request's, or if @urgent before all swaps. */
void gm_pump_add(struct gm_pump *pump, struct gm_fence *fence, bool urgent);

/* numa.c */

/** gm_numa_discover() - set the GPU's node and CPUs, once its PCI address is known. */
void gm_numa_discover(struct gm_gpu *gpu);
void gm_numa_bind_thread(struct gm_gpu *gpu);
void gm_numa_place(struct gm_gpu *gpu, void *base, size_t size);

#endif

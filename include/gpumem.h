/* SPDX-License-Identifier: Apache-2.0 */
/*
 * libgpumem: use the files of a gpumemfs mount in place. The offline planner is in <gpumem_plan.h>.
 *
 *	struct gpumem *mount;
 *	struct gpumem_buffer *weights;
 *
 *	if (gpumem_open(path, &mount) || gpumem_attach(mount, path, 0, &weights))
 *		errx(1, "%s", gpumem_error());
 *	launch(gpumem_buffer_pointer(weights), gpumem_buffer_size(weights));
 *	gpumem_detach(weights);
 *	gpumem_close(mount);
 *
 * Errors. A function that returns int fails with a negative errno, and gpumem_error() then names
 * the path, the cause and the remedy. The library never prints or exits. A call that waits for free
 * memory, a swap or a file returns -EINTR when a signal handler runs, and can then be made again.
 *
 * Threads. Any thread may make any call at any time, except that nothing may use an object during
 * or after the call that frees it, and that a stage or an event stream serves one thread at a time.
 * Every call leaves the thread's CUDA context as it was. None is safe for pthread_cancel().
 *
 * Processes. Descriptors are close-on-exec, and a forked child has them closed, so it keeps none of
 * its parent's attachments, working sets or temporaries alive. The child may go on using a struct
 * gpumem, as a client of its own; it can only free the other objects that it inherits. CUDA does
 * not work in a child whose parent had started it.
 *
 * The daemon. Attached memory stays valid if the daemon dies. Calls fail with -ENOTCONN until a new
 * daemon has mounted, and then connect to that one.
 *
 * Paths are as for open(2). A "device" is the N of a mount's devN, and an "ordinal" is the number
 * that CUDA gives a GPU in this process. A file is "resident" while it is in GPU memory, and "held"
 * while it is pinned, attached or in a working set. gpumemfs(8) defines the other terms.
 */
#ifndef GPUMEM_H
#define GPUMEM_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* A timeout is in milliseconds, or one of these. */
#define GPUMEM_FOREVER (-1)
#define GPUMEM_MOUNT_WAIT (-2) /* when waiting for memory: use the mount's wait= option */

/* Flags. Each function lists those it takes, and refuses others with -EINVAL. */
#define GPUMEM_WRITE 0x1u
#define GPUMEM_ACCEPT_WRITES 0x2u
#define GPUMEM_NO_REPLACE 0x4u
#define GPUMEM_KEEP 0x8u
#define GPUMEM_REPLACE_DELETE 0x100u
#define GPUMEM_REPLACE_PIN 0x200u
#define GPUMEM_REPLACE_SHARE 0x400u

struct gpumem;
struct gpumem_buffer;
struct gpumem_device;
struct gpumem_events;
struct gpumem_set;
struct gpumem_stage;

/**
 * gpumem_version() - the version of the library in use
 *
 * Return: a static string of the form "MAJOR.MINOR.PATCH".
 */
const char *gpumem_version(void);

/**
 * gpumem_error() - why this thread's last failed call failed
 *
 * Return: "PATH: cause; remedy", valid until the thread's next call. The path is as the caller gave
 * it, so it may hold control characters or invalid UTF-8.
 */
const char *gpumem_error(void);

/**
 * gpumem_explain() - have gpumem_error() explain a failure of the program's own system call
 * @error: the negative errno that write(), ftruncate() or the like has just given this thread
 * @path: the file, which is on a gpumemfs mount
 *
 * For ENOSPC, EDQUOT and some others, it asks the daemon which limit or process was in the way.
 *
 * Return: @error.
 */
int gpumem_explain(int error, const char *path);

/**
 * DOC: Mounts
 *
 * A struct gpumem is one client of one mount. It keeps at most two descriptors open, however many
 * files it attaches. It opens them, and loads the driver, only when it first needs them. Swappable
 * buffers add one descriptor and two threads.
 */

/**
 * gpumem_find() - the root of the mount that holds a path
 * @path: anything in the mount, which need not exist yet; or NULL for $GPUMEM_ROOT, else /gpumem
 * @root: receives an absolute path; PATH_MAX bytes are always enough
 * @size: of @root
 *
 * Return: 0, -ENODEV if @path is not in a gpumemfs mount, or -ENOTCONN if the daemon is dead.
 */
int gpumem_find(const char *path, char *root, size_t size);

/** gpumem_open() - become a client of the mount that gpumem_find() gives for @path */
int gpumem_open(const char *path, struct gpumem **mount);

/**
 * gpumem_open_primary() - like gpumem_open(), but all calls for one mount share one client
 *
 * The client lasts until each call has been matched by gpumem_close(), and all of its buffers,
 * working sets and stages have been freed.
 */
int gpumem_open_primary(const char *path, struct gpumem **mount);

/**
 * gpumem_close() - wait for pending gpumem_free_async() calls, then close @mount (or NULL)
 *
 * Objects made from @mount stay valid, and its temporaries are deleted when the last of those is
 * freed. The primary contexts that it used stay until the process exits or resets them.
 */
void gpumem_close(struct gpumem *mount);

/** gpumem_root() - the mount's root, as an absolute path */
const char *gpumem_root(const struct gpumem *mount);

/**
 * DOC: The driver
 *
 * The library loads $GPUMEM_DRIVER ("cuda", "emu" or a library's path), or else the kind of driver
 * that the daemon runs on. It gives the emulator the daemon's settings. It loads a library that a
 * mount names only if that mount belongs to root or to the caller.
 */

/**
 * gpumem_driver_path() - what the library would pass to dlopen(), without loading it
 *
 * Return: 1 if that is the emulator, 0 if not, or -EPERM if only an untrusted mount names it.
 */
int gpumem_driver_path(struct gpumem *mount, char *path, size_t size);

/**
 * gpumem_driver_settings() - the environment for a program that starts the emulator by itself
 * @mount: the mount
 * @text: receives words of the form GPUMEM_EMU_NAME=VALUE with spaces between; none on a GPU
 * @size: of @text; 4096 is always enough
 */
int gpumem_driver_settings(struct gpumem *mount, char *text, size_t size);

/**
 * gpumem_use_driver() - take the driver's functions from @lookup, and call its cuInit()
 * @mount: a client that has not used the driver yet; otherwise the call fails with -EBUSY
 * @lookup: like dlsym(), for exact names such as "cuMemcpyHtoD_v2"; used only during this call
 * @data: its first argument
 *
 * A library that interposes on the driver passes the real dlsym() and the real driver's handle.
 */
int gpumem_use_driver(struct gpumem *mount, void *(*lookup)(void *data, const char *name),
		      void *data);

/**
 * DOC: Devices
 */

/** gpumem_device_count() - how many devices the mount has */
int gpumem_device_count(struct gpumem *mount);

/** gpumem_device_of_path() - the device that holds @path, which need not exist yet */
int gpumem_device_of_path(struct gpumem *mount, const char *path);

/** gpumem_device_of_uuid() - the first device on a GPU, or -ENODEV. "GPU-" may be left off. */
int gpumem_device_of_uuid(struct gpumem *mount, const char *uuid);

/** gpumem_device_of_ordinal() - the first device on one of this process's GPUs, or -ENODEV */
int gpumem_device_of_ordinal(struct gpumem *mount, int ordinal);

/** gpumem_device_ordinal() - the ordinal of a device's GPU, or -ENODEV if CUDA does not show it */
int gpumem_device_ordinal(struct gpumem *mount, unsigned int device);

/** gpumem_device_read() - take a snapshot of the keys of sys/devN/info and sys/devN/stats */
int gpumem_device_read(struct gpumem *mount, unsigned int device, struct gpumem_device **snapshot);

/** gpumem_device_key() - the snapshot's key number @n, or NULL past the last */
const char *gpumem_device_key(const struct gpumem_device *snapshot, size_t n);

/** gpumem_device_text() - the value of @key, or NULL if there is none */
const char *gpumem_device_text(const struct gpumem_device *snapshot, const char *key);

/** gpumem_device_number() - the value of @key. Return: 0, -ENOENT, or -EINVAL if not a number. */
int gpumem_device_number(const struct gpumem_device *snapshot, const char *key, uint64_t *value);

/** gpumem_device_free() - free @snapshot, which may be NULL, and its strings */
void gpumem_device_free(struct gpumem_device *snapshot);

/** gpumem_device_evict() - swap out every file that is not held; root or the mounting user only */
int gpumem_device_evict(struct gpumem *mount, unsigned int device);

/** gpumem_device_compact() - give spare memory back to the driver; root or mounting user only */
int gpumem_device_compact(struct gpumem *mount, unsigned int device);

/**
 * DOC: Files
 *
 * These need no struct gpumem and no driver. A path outside any gpumemfs mount is -ENODEV.
 */

#define GPUMEM_RESIDENT 0
#define GPUMEM_PARTIAL 1
#define GPUMEM_SWAPPED 2

struct gpumem_stat {
	uint64_t handle;
	uint64_t generation; /* changes with the size, and never repeats */
	uint64_t size;
	uint64_t granted; /* the memory allocated for it, in bytes */
	uint64_t resident_bytes; /* how much of @size is on the GPU */
	uint64_t idle_ms;
	uint32_t device;
	uint32_t start; /* padding between an address aligned to at least 256 and byte 0 */
	uint32_t state; /* GPUMEM_RESIDENT, GPUMEM_PARTIAL or GPUMEM_SWAPPED */
	uint32_t pin; /* 1 if it is pinned */
	uint32_t pins; /* all holds: @pin, attachments and working sets */
	uint32_t attaches;
	uint32_t writers; /* how many of @attaches are writable */
	uint32_t shared; /* 1 if readers may attach */
	uint64_t version; /* rises whenever the contents may have changed */
	uint64_t deleted; /* 1 if it has no name left */
	uint64_t reserved[4];
};

int gpumem_stat(const char *path, struct gpumem_stat *stat);

/** gpumem_stat_fd() - gpumem_stat() for an open file, in one request */
int gpumem_stat_fd(int fd, struct gpumem_stat *stat);

/** gpumem_pin() - swap a file in and keep it resident, or fail with -ENOSPC and change nothing */
int gpumem_pin(const char *path);
int gpumem_unpin(const char *path);

/** gpumem_prefetch() - swap a file in without pinning it */
int gpumem_prefetch(const char *path);

/** gpumem_evict() - swap a file out. Return: 0, -EBUSY if it is held, or -ENOSPC. */
int gpumem_evict(const char *path);

/** gpumem_share() - set whether users who can only read a file may attach it, and so write it */
int gpumem_share(const char *path, int readers);

/**
 * gpumem_wait() - wait until a path names a file whose generation differs from @generation
 * @path: a file that need not exist yet
 * @generation: the one already seen, or 0 to wait for the file to exist
 * @timeout_ms: how long
 * @next: NULL, or receives the new generation
 *
 * Return: 0, -ETIMEDOUT or -EINTR.
 */
int gpumem_wait(const char *path, uint64_t generation, int timeout_ms, uint64_t *next);

/**
 * DOC: Buffers
 *
 * A buffer is a file mapped into this process, at one contiguous device address in the primary
 * context of its GPU. While it is attached the file's size cannot change, and unless the buffer is
 * swappable the file is resident.
 */

/**
 * gpumem_attach() - map a file
 * @mount: the mount that holds it, else -EXDEV
 * @path: the file
 * @flags: GPUMEM_WRITE to map it writable. GPUMEM_SWAPPABLE to make the buffer swappable: the call
 *	then only reserves its addresses, and needs no room.
 * @buffer: receives the buffer
 *
 * Return: 0; -EACCES unless the caller may write the file, owns it, or may read it and it is
 * shared; -ENOSPC if it cannot be made resident; -ENODEV if this process cannot see its GPU.
 */
int gpumem_attach(struct gpumem *mount, const char *path, unsigned int flags,
		  struct gpumem_buffer **buffer);

/** gpumem_attach_fd() - gpumem_attach() for an open file. The caller may close @fd afterwards. */
int gpumem_attach_fd(struct gpumem *mount, int fd, unsigned int flags,
		     struct gpumem_buffer **buffer);

/** gpumem_attach_handle() - gpumem_attach() for the handle of a file that the caller owns */
int gpumem_attach_handle(struct gpumem *mount, uint64_t handle, unsigned int flags,
			 struct gpumem_buffer **buffer);

/**
 * gpumem_create() - create a zero-filled file and map it writable. A failure leaves no file.
 * @mount: the mount
 * @path: the new file; -EEXIST if it exists
 * @size: in bytes
 * @start: bytes of padding between an aligned address and its first byte; less than a granule
 * @mode: as for open(2)
 * @buffer: receives the buffer; or NULL to make the file only
 */
int gpumem_create(struct gpumem *mount, const char *path, uint64_t size, uint32_t start,
		  unsigned int mode, struct gpumem_buffer **buffer);

/**
 * gpumem_alloc() - create a zero-filled temporary and map it writable
 *
 * It is freed with its buffer, or when the process ends, unless it has been published or renamed
 * out of its directory. @start is as for gpumem_create().
 */
int gpumem_alloc(struct gpumem *mount, unsigned int device, uint64_t size, uint32_t start,
		 struct gpumem_buffer **buffer);

/** gpumem_alloc_wait() - the same, but it waits @timeout_ms for room, not the mount's wait= */
int gpumem_alloc_wait(struct gpumem *mount, unsigned int device, uint64_t size, uint32_t start,
		      int timeout_ms, struct gpumem_buffer **buffer);

/**
 * gpumem_publish() - wait for queued work, then give a temporary a permanent name, atomically
 * @buffer: from gpumem_alloc(); it stays attached
 * @path: on the same device, else -EXDEV. Processes that use an older file there keep it.
 * @mode: the file's permissions; the umask does not apply
 * @flags: GPUMEM_NO_REPLACE to fail with -EEXIST if there is an older file
 */
int gpumem_publish(struct gpumem_buffer *buffer, const char *path, unsigned int mode,
		   unsigned int flags);

/**
 * gpumem_detach() - wait for the work queued on the GPU, then unmap and free @buffer (or NULL)
 *
 * Return: 0, -EIO if that work or the wait failed, or -EBUSY while a stream captures a graph. The
 * caller must not use @buffer again in any case. If the wait failed, the memory stays mapped until
 * a later gpumem_detach() or gpumem_flush() succeeds in waiting.
 */
int gpumem_detach(struct gpumem_buffer *buffer);

/** gpumem_buffer_pointer() - the CUdeviceptr of the first byte, or 0 for an empty file */
uint64_t gpumem_buffer_pointer(const struct gpumem_buffer *buffer);

/** gpumem_buffer_host() - the address as a host pointer (emulator in fast mode only), or NULL */
void *gpumem_buffer_host(const struct gpumem_buffer *buffer);

uint64_t gpumem_buffer_size(const struct gpumem_buffer *buffer);
uint64_t gpumem_buffer_handle(const struct gpumem_buffer *buffer);
uint64_t gpumem_buffer_generation(const struct gpumem_buffer *buffer);
unsigned int gpumem_buffer_device(const struct gpumem_buffer *buffer);
int gpumem_buffer_ordinal(const struct gpumem_buffer *buffer);

#define GPUMEM_BUFFER_WRITABLE 0x1u
#define GPUMEM_BUFFER_HOST 0x2u /* the CPU can use the pointer; set for empty files too */
#define GPUMEM_BUFFER_RELEASED 0x4u
#define GPUMEM_BUFFER_TEMPORARY 0x8u /* from gpumem_alloc(), and not published */
#define GPUMEM_BUFFER_SWAPPABLE 0x10u
#define GPUMEM_BUFFER_UNMAPPED 0x20u /* swappable, and the next use has to bring it in */

unsigned int gpumem_buffer_flags(const struct gpumem_buffer *buffer);

/** gpumem_buffer_path() - the name that it was attached, made or last published under */
int gpumem_buffer_path(const struct gpumem_buffer *buffer, char *path, size_t size);

/**
 * gpumem_locate() - which of this process's buffers, of any mount, holds a device address
 * @address: the address
 * @path: receives what gpumem_buffer_path() gives
 * @size: of @path
 * @offset: receives the place in the file
 *
 * Return: 0, or -ENOENT.
 */
int gpumem_locate(uint64_t address, char *path, size_t size, uint64_t *offset);

/** gpumem_grant() - give the peer GPU @ordinal access, which lasts across release and acquire */
int gpumem_grant(struct gpumem_buffer *buffer, int ordinal);

/**
 * gpumem_release() - wait for queued work, then unmap buffers but keep their addresses reserved
 *
 * Using a released pointer is fatal to the CUDA context. Buffers already released are skipped. A
 * released file is not held, so it can be swapped out, and deleting it frees it. The call first
 * waits for the uses under way. A swappable buffer is swappable again after gpumem_acquire().
 *
 * Return: 0. With nothing released: -ENOTCONN if a buffer's daemon has gone, -EDEADLK if this
 * thread is inside a use of one, or -EINTR.
 */
int gpumem_release(struct gpumem_buffer *const *buffers, size_t count);

/**
 * gpumem_acquire() - map released buffers again, at the same addresses, all or none
 * @buffers: from one struct gpumem; those that are not released are skipped
 * @count: the length of @buffers; -E2BIG if more than 4096 of them are released
 * @flags: GPUMEM_ACCEPT_WRITES to take a file that someone has written since its release
 * @timeout_ms: how long to wait for free memory
 *
 * Return: 0; -ESTALE if a file is gone, has a new generation or was written; -ENOSPC or -EINTR.
 */
int gpumem_acquire(struct gpumem_buffer *const *buffers, size_t count, unsigned int flags,
		   int timeout_ms);

/**
 * gpumem_free_async() - detach a buffer once a stream has finished the work queued so far
 * @buffer: the buffer, which is no longer the caller's if the call succeeds
 * @stream: a CUstream or cudaStream_t of its GPU's primary context; NULL is the default stream
 *
 * A temporary from gpumem_alloc() is then finalized. The call blocks only if the buffers waiting to
 * be freed would exceed gpumem_set_free_limit(). It fails with -EBUSY if @stream is capturing a
 * graph.
 */
int gpumem_free_async(struct gpumem_buffer *buffer, void *stream);

/** gpumem_set_free_limit() - how many bytes gpumem_free_async() may have pending; default 1 GiB */
void gpumem_set_free_limit(struct gpumem *mount, uint64_t bytes);

/** gpumem_flush() - wait for pending gpumem_free_async() calls, and retry failed detaches */
void gpumem_flush(struct gpumem *mount);

/**
 * DOC: Swappable buffers
 *
 * A swappable buffer is certain to be mapped only during a "use". Between uses, the daemon may
 * recall it to make room, and a thread of the library then waits for the GPU's queued work and
 * unmaps it. Its addresses stay reserved, and the next use maps it there again. Touching it outside
 * a use can be fatal to the CUDA context. Work that was queued during a use may finish after it.
 *
 * Mapped or not, it keeps its file alive, fixes its size and sees what others write. If the file is
 * replaced, the buffer keeps the old one. If it is deleted, the next use fails with -ESTALE. If the
 * daemon dies, mapped buffers stay usable, and the others fail with -ESTALE.
 *
 * Waiting for the GPU would invalidate a graph capture, so a recall waits until no use is open on
 * that GPU in this process, and holds back new ones for up to the mount's recall= time. Therefore
 * put every capture, and every launch of a graph, inside a use of all the buffers that it touches.
 * A use does not count as open while its thread waits for room in this library.
 *
 * The copies below make their own use. Every other call works on a swappable buffer as on a "firm"
 * (not swappable) one, mapped or not.
 */

#define GPUMEM_SWAPPABLE 0x10u
#define GPUMEM_NESTED 0x20u
#define GPUMEM_TRY 0x40u

/**
 * gpumem_make_swappable() - let the daemon recall buffers, all or none
 *
 * Those that are swappable already are skipped. A released one becomes swappable when acquired.
 *
 * Return: 0; -EOPNOTSUPP if the daemon predates leases; -EDQUOT past 65,536 for one struct gpumem.
 */
int gpumem_make_swappable(struct gpumem_buffer *const *buffers, size_t count);

/**
 * gpumem_make_firm() - bring swappable buffers in, all or none, and keep them mapped from now on
 *
 * Return: as gpumem_use_begin(), or -EDQUOT past the mount's user_hold=.
 */
int gpumem_make_firm(struct gpumem_buffer *const *buffers, size_t count, int timeout_ms);

/**
 * gpumem_use_begin() - have buffers mapped, all or none, until gpumem_use_end()
 * @buffers: swappable or firm, and one may be listed twice. The swappable ones must be from one
 *	struct gpumem, else -EXDEV.
 * @count: up to 4096, else -E2BIG; 0 is allowed
 * @flags: GPUMEM_TRY to fail with -EAGAIN, and no message, unless the use can begin with no wait
 *	and no system call. GPUMEM_NESTED if another thread's use may be waiting for this one, as
 *	for a helper thread: a recall then does not hold it back.
 * @timeout_ms: how long to wait for room; usually GPUMEM_FOREVER. Even 0 waits for idle buffers to
 *	be recalled, and for the transfer.
 *
 * Uses are counted, so any number of threads may use a buffer at once. If all the buffers are
 * mapped, beginning and ending make no system call. A thread that is inside a use may begin
 * another, which no recall holds back. The outer buffers then count towards whether it can fit.
 *
 * Return: a positive number for gpumem_use_end(). -ENOSPC at once if the buffers could never fit,
 * or else at the timeout; -EDEADLK if nested uses wait for each other; -ESTALE if a file was
 * deleted or lost with its daemon; -ENXIO if a buffer is released; -EINTR; -EBADF after a fork.
 */
int gpumem_use_begin(struct gpumem_buffer *const *buffers, size_t count, unsigned int flags,
		     int timeout_ms);

/**
 * gpumem_use_end() - end a use, from any thread and in any order. It never waits.
 *
 * Its buffers may have been detached meanwhile.
 *
 * Return: 0, or -EBADF if @use is not under way.
 */
int gpumem_use_end(int use);

/**
 * struct gpumem_rebinding - one buffer of gpumem_rebind()
 * @buffer: swappable or firm; from gpumem_attach(), gpumem_attach_fd() or gpumem_create()
 * @shift: what to add to its pointer. For byte N of the new file to lie where byte M of the old one
 *	does, pass M - N.
 * @fd: the new file, open as for gpumem_attach_fd(), on the same GPU
 * @reserved: zero
 */
struct gpumem_rebinding {
	struct gpumem_buffer *buffer;
	int64_t shift;
	int fd;
	uint32_t reserved[3];
};

/**
 * gpumem_rebind() - map other files at buffers' addresses, between uses, all or none
 * @list: buffers of one struct gpumem, each listed once
 * @count: up to 4096
 * @timeout_ms: how long to wait for room for the firm buffers. Swappable ones need none.
 *
 * It waits for the uses under way and for queued work. The old and the new files need not fit
 * together. Each buffer keeps its flags, grants and path, and takes the new file's size, handle and
 * generation, so other threads may ask for those, or for its pointer, only inside a use. A new file
 * may reach up to 16 MiB beyond either end of the buffer's first file.
 *
 * Return: 0. With the old files kept: -ERANGE if a file reaches too far; -EBUSY if someone has it
 * attached at an alignment that does not suit; -EDEADLK if this thread is inside a use of a buffer;
 * -ENXIO if one is released; -EXDEV; -ENOSPC; -EINTR. If a firm buffer's old file cannot be brought
 * back after a failure, the buffer is left swappable.
 */
int gpumem_rebind(const struct gpumem_rebinding *list, size_t count, int timeout_ms);

/**
 * DOC: Copies
 *
 * gpumem_read(), gpumem_write() and gpumem_copy() are ordered after all work already queued on the
 * GPUs involved, and are complete on return. A range outside the buffer is -ERANGE, a read-only
 * target -EBADF, and a released buffer -ENXIO.
 */

int gpumem_read(struct gpumem_buffer *buffer, uint64_t offset, void *to, size_t size);
int gpumem_write(struct gpumem_buffer *buffer, uint64_t offset, const void *from, size_t size);

/** gpumem_copy() - copy into a buffer from the address @from, on any GPU; no overlap */
int gpumem_copy(struct gpumem_buffer *buffer, uint64_t offset, uint64_t from, size_t size);

/**
 * gpumem_stage_new() - allocate @size bytes of page-locked host memory, with its own stream for
 * uploads to @device
 *
 * To overlap reading with uploading, give each thread two stages and alternate between them: wait
 * for one, fill it, and start its upload.
 */
int gpumem_stage_new(struct gpumem *mount, unsigned int device, size_t size,
		     struct gpumem_stage **stage);

/** gpumem_stage_data() - the memory, aligned to a page */
void *gpumem_stage_data(const struct gpumem_stage *stage);

/** gpumem_stage_upload() - start to copy the stage's first @size bytes to @offset in @buffer */
int gpumem_stage_upload(struct gpumem_stage *stage, struct gpumem_buffer *buffer, uint64_t offset,
			size_t size);

/** gpumem_stage_wait() - wait for the stage's uploads. Return: 0, or -EIO if one failed. */
int gpumem_stage_wait(struct gpumem_stage *stage);

/** gpumem_stage_free() - wait for its uploads, then free @stage, which may be NULL */
void gpumem_stage_free(struct gpumem_stage *stage);

/**
 * DOC: Temporaries and working sets, by handle
 *
 * A temporary belongs to the struct gpumem that made it, and shows as devN/COMM-PID/HANDLE. These
 * calls need no driver. An unknown or freed handle is -ENOENT, and another user's is refused. A
 * @generation of 0 matches any; otherwise a mismatch is -ESTALE and changes nothing.
 */

/** gpumem_temp_new() - create a zero-filled temporary of @count * @size bytes (or -EOVERFLOW) */
int gpumem_temp_new(struct gpumem *mount, unsigned int device, uint64_t count, uint64_t size,
		    uint32_t start, uint64_t *handle);

/**
 * gpumem_temp_dir() - the absolute path of the directory for a device's temporaries, made if need
 * be
 *
 * Whatever is made in it is a temporary too, so a folder can be filled there and then renamed out.
 */
int gpumem_temp_dir(struct gpumem *mount, unsigned int device, char *path, size_t size);

/**
 * gpumem_replace() - put a finished file or folder in the place of an older one, atomically
 * @staged: the new version, made in gpumem_temp_dir()
 * @path: on the same device. It need not exist.
 * @flags: GPUMEM_REPLACE_PIN or GPUMEM_REPLACE_SHARE to leave the new files' own pin or sharing as
 *	it is; GPUMEM_REPLACE_DELETE to keep nothing of the old folder that @staged lacks
 *
 * Each new file gets the pin, sharing, priority and mode of the one that it replaces, and its owner
 * if the caller may set that. Files of the old folder that "gpumem load" did not write move to the
 * new one. A symbolic link in @staged keeps an old file; see user.gpumem.merge in gpumemfs(8).
 *
 * Return: 0; -EAGAIN if another program changed @path in a way that needs a new look; -ENOSPC if a
 * pin cannot be carried over. After an error, @staged exists if and only if @path is as it was.
 */
int gpumem_replace(const char *staged, const char *path, unsigned int flags);

/** gpumem_temp_keep() - keep this client's directories on all devices; creates @device's */
int gpumem_temp_keep(struct gpumem *mount, unsigned int device);

/** gpumem_temp_path() - the absolute path that a temporary was made under */
int gpumem_temp_path(struct gpumem *mount, uint64_t handle, char *path, size_t size);

/** gpumem_temp_free() - remove a temporary; its memory goes once nobody has it attached */
int gpumem_temp_free(struct gpumem *mount, uint64_t handle);

/** gpumem_temp_finalize() - allow gpumem_sweep(), or a memory shortage, to free a temporary */
int gpumem_temp_finalize(struct gpumem *mount, uint64_t handle, uint64_t generation);

/** gpumem_temp_is_finalized() - Return: 1 if it is finalized or gone, 0 if not. */
int gpumem_temp_is_finalized(struct gpumem *mount, uint64_t handle, uint64_t generation);

/** gpumem_sweep() - free the finalized temporaries that nobody holds. Return: how many. */
int gpumem_sweep(struct gpumem *mount, unsigned int device);

/** gpumem_lookup() - gpumem_stat() for a handle */
int gpumem_lookup(struct gpumem *mount, uint64_t handle, uint64_t generation,
		  struct gpumem_stat *stat);

/**
 * gpumem_set_pin() - swap files in and keep them resident, all of them or none
 * @mount: the mount
 * @handles: the files
 * @generations: NULL, or one for each
 * @count: how many, up to 16,384
 * @timeout_ms: how long to wait for free memory
 * @set: receives the working set
 *
 * Return: 0, -ESTALE, -ENOENT, -ENOSPC or -EINTR.
 */
int gpumem_set_pin(struct gpumem *mount, const uint64_t *handles, const uint64_t *generations,
		   size_t count, int timeout_ms, struct gpumem_set **set);

/** gpumem_set_unpin() - end the working set and free @set, which may be NULL */
void gpumem_set_unpin(struct gpumem_set *set);

/**
 * DOC: The pool
 *
 * A process-wide allocator that works like cuMemAlloc(). Each block is a temporary, rounded up to
 * whole granules. The PyTorch and CuPy hooks below are built on it.
 */

#define GPUMEM_ANY_DEVICE (-1)

struct gpumem_block {
	uint64_t pointer;
	uint64_t size; /* as requested */
	uint64_t handle;
	void *context; /* the CUcontext that was current, or else its GPU's primary one */
	int ordinal;
	uint32_t reserved[7];
};

/**
 * gpumem_pool_use() - choose where the pool's allocations come from, from now on
 * @mount: the client to use; the pool takes its own reference. Without this call, the pool opens
 *   the default mount.
 * @device: the virtual device to use on its GPU, or GPUMEM_ANY_DEVICE; other GPUs use their first
 * @flags: GPUMEM_KEEP to keep the blocks that are still allocated when the process ends
 */
int gpumem_pool_use(struct gpumem *mount, int device, unsigned int flags);

/** gpumem_pool_alloc() - allocate @size > 0 zero-filled bytes on the GPU @ordinal */
int gpumem_pool_alloc(int ordinal, uint64_t size, uint64_t *pointer);

/**
 * gpumem_pool_free() - wait for the work queued on the GPU, then free a block
 *
 * Return: as gpumem_detach(); or -ENOENT if @pointer is not the pool's, -EINVAL if inside a block.
 */
int gpumem_pool_free(uint64_t pointer);

/** gpumem_pool_free_async() - free a block in stream order, as gpumem_free_async() does */
int gpumem_pool_free_async(uint64_t pointer, void *stream);

/** gpumem_pool_clear() - gpumem_pool_free() for each block of the CUcontext @context */
int gpumem_pool_clear(void *context);

/** gpumem_pool_find() - the block that holds @address, or -ENOENT */
int gpumem_pool_find(uint64_t address, struct gpumem_block *block);

/** gpumem_pool_grant() - gpumem_grant() to @peer for all blocks on @ordinal, now and later */
int gpumem_pool_grant(int ordinal, int peer);

/* For PyTorch's CUDAPluggableAllocator and CuPy's CFunctionAllocator. A failure gives NULL. */
void *gpumem_torch_alloc(size_t size, int ordinal, void *stream);
void gpumem_torch_free(void *pointer, size_t size, int ordinal, void *stream);
void *gpumem_cupy_malloc(void *unused, size_t size, int ordinal);
void gpumem_cupy_free(void *unused, void *pointer, int ordinal);

/**
 * DOC: Events
 */

/** gpumem_events_open() - follow sys/events, beginning with the recent events that it keeps */
int gpumem_events_open(struct gpumem *mount, struct gpumem_events **events);

/** gpumem_events_fd() - a descriptor to poll once gpumem_events_next() has timed out */
int gpumem_events_fd(const struct gpumem_events *events);

/**
 * gpumem_events_next() - wait for an event
 * @events: the stream
 * @timeout_ms: how long to wait; 0 does not wait
 * @json: receives one JSON object with no newline, valid until the next call on @events
 *
 * Return: 0, -ETIMEDOUT, -EINTR, or -ENOTCONN from the time that the daemon exits.
 */
int gpumem_events_next(struct gpumem_events *events, int timeout_ms, const char **json);

/** gpumem_events_close() - free @events, which may be NULL */
void gpumem_events_close(struct gpumem_events *events);

#ifdef __cplusplus
}
#endif

#endif

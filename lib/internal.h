/* SPDX-License-Identifier: Apache-2.0 */
/*
 * What the client library's files share.
 *
 * There is one lock for the whole process. It guards only lists, counts and flags, and is never
 * held across a driver call or anything that waits, so that fork() can always take it. A slow
 * object is created without the lock; if two threads race to create it, the loser frees its copy.
 *
 * A function that fails has set the thread's error message, unless it is marked "silent". Cleanup
 * after a failure calls only silent functions, so that the first cause is the one reported.
 */
#ifndef GM_LIB_INTERNAL_H
#define GM_LIB_INTERNAL_H

#include <errno.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <sys/queue.h>
#include <sys/types.h>

#include "cuda/driver.h"
#include "include/gpumem.h"
#include "include/gpumem_ioctl.h"
#include "include/protocol.h"

#pragma GCC visibility push(hidden)

#define GM_UUID_SIZE sizeof(((struct gpumem_ioc_device *)0)->uuid)
#define GM_FD_PATH "/proc/self/fd/%d"

/* error.c */

#define GM_NO_SUCH_DEVICE "the mount has no such device; see gpumem df"
#define GM_START_TOO_LARGE "the start offset is too large; keep it under one granule"

__attribute__((format(printf, 2, 3))) void gm_error_format(const char *name, const char *format,
							   ...);
void gm_error_describe(int err, const char *name);

/** gm_error_say() - set the message "@name: ...". Return: @err (a macro, for static analysis). */
#define gm_error_say(err, name, ...)                \
	({                                          \
		int said = (err);                   \
		gm_error_format(name, __VA_ARGS__); \
		said;                               \
	})

/** gm_error() - set the standard message for @err, unless it is a success. Return: @err. */
static inline int gm_error(int err, const char *name)
{
	if (err < 0)
		gm_error_describe(err, name);
	return err;
}

/** gm_error_making() - gm_error() for a failure to give a file the new name @path. */
int gm_error_making(int err, const char *path);

/** gm_error_flags() - refuse any of @flags that are not @known. */
int gm_error_flags(unsigned int flags, unsigned int known, const char *name);

int gm_error_released(const struct gpumem_buffer *buffer);
int gm_error_lost(const struct gpumem_buffer *buffer);

/** gm_errno() - -errno, with ECONNABORTED (a dead FUSE daemon) turned into ENOTCONN. */
int gm_errno(void);

/** gm_text_copy() - hand @text to the caller, or fail with -ERANGE. */
int gm_text_copy(char *to, size_t size, const char *text);

/* A name to use in messages for an object that has no path. */
struct gm_name {
	char text[PATH_MAX + 128];
};

/** gm_error_save() - the message, to restore after a cleanup that is not silent. */
struct gm_name gm_error_save(void);
void gm_error_restore(const struct gm_name *saved);

struct gm_name gm_name_device(const struct gpumem *mount, unsigned int device);
struct gm_name gm_name_handle(const struct gpumem *mount, uint64_t handle);

/* process.c */

void gm_process_lock(void);
void gm_process_unlock(void);

/** gm_process_wait() - drop the lock, sleep until gm_process_wake(), and take it again. */
void gm_process_wait(void);
void gm_process_wake(void);

#define GM_NEVER UINT64_MAX

/** gm_process_sleep() - gm_process_wait() until a monotonic time. Return: 0 or -EINTR. Silent. */
int gm_process_sleep(uint64_t until_ns);

/** gm_process_epoch() - a number that a fork changes in the child. */
unsigned int gm_process_epoch(void);

/** gm_process_check() - fail with -EBADF for an object that was made in another @epoch. */
int gm_process_check(unsigned int epoch, const char *name);

/** struct gm_fd - a descriptor that a forked child closes. @number is -1 while it is closed. */
struct gm_fd {
	int number;
	LIST_ENTRY(gm_fd) link;
};

#define GM_FD_CLOSED ((struct gm_fd){ .number = -1 })

/**
 * gm_fd_adopt() - track the descriptor @number. The caller must have held the lock since creating
 * it. All the gm_fd functions are silent.
 */
int gm_fd_adopt(struct gm_fd *fd, int number);

/** gm_fd_move() - with the lock, hand an open descriptor to a closed @to. */
void gm_fd_move(struct gm_fd *to, struct gm_fd *from);

int gm_fd_open(struct gm_fd *fd, const char *path, int flags, mode_t mode);
void gm_fd_close(struct gm_fd *fd);
int gm_fd_ioctl(int number, unsigned long request, void *argument);

/** gm_deadline() - the monotonic millisecond at which a timeout ends. */
uint64_t gm_deadline(int timeout_ms);

/** gm_deadline_left() - the milliseconds until a deadline, but at most @most. */
int gm_deadline_left(uint64_t deadline, int most);

/* mount.c */

struct gpumem {
	/* All but @root is under the lock. */
	unsigned int refs;
	bool primary;
	LIST_ENTRY(gpumem) link; /* in the list of primary clients, if it is one */
	struct gm_session *session; /* the latest, or NULL */
	struct gm_cuda_state *cuda; /* set once */
	struct {
		TAILQ_HEAD(, gpumem_buffer) buffers;
		/* Still mapped, because detach could not wait. */
		SLIST_HEAD(, gpumem_buffer) stranded;
		uint64_t bytes, limit;
		unsigned int epoch;
		bool running; /* the polling thread runs, and holds a reference */
	} deferred;
	char root[];
};

void gm_mount_get(struct gpumem *mount);
void gm_mount_put(struct gpumem *mount);

/** gm_mount_resolve() - realpath() of @path, or of its nearest ancestor that exists. Silent. */
int gm_mount_resolve(const char *path, char real[PATH_MAX]);

/** gm_mount_is_trusted() - whether the kernel says that root or the caller mounted @device. */
bool gm_mount_is_trusted(dev_t device);

/* session.c */

/**
 * struct gm_session - one client's connection to one instance of the daemon. Its attachments,
 * working sets and temporaries last as long as its descriptors, which are set once, under the lock.
 * @device: st_dev of the mount that @info came from
 */
struct gm_session {
	struct gpumem_ioc_info info;
	char (*uuids)[GM_UUID_SIZE];
	uint64_t *granules;
	dev_t device;
	unsigned int epoch;
	struct gm_fd control, socket;
	/* The rest is under the lock. */
	unsigned int refs;
	LIST_HEAD(, gm_call) calls;
	uint64_t last_tag;
	bool reading; /* some thread is reading replies for all callers */
	bool broken;
	bool subscribing;
	struct gm_subscription *subscription; /* to recalls; set once */
	void (*unsubscribe)(struct gm_subscription *subscription);
};

/** gm_session_get() - the latest session. With @verify, ask whether its daemon is still there. */
int gm_session_get(struct gpumem *mount, bool verify, struct gm_session **session);
void gm_session_put(struct gm_session *session);

/** gm_session_keep() - move @fresh to the session's descriptor @kept, unless that is open. */
void gm_session_keep(struct gm_fd *kept, struct gm_fd *fresh);
bool gm_session_has(const struct gm_fd *kept);

/** gm_session_ioctl() - on the control descriptor, which is open. Silent. */
int gm_session_ioctl(struct gm_session *session, unsigned long request, void *argument);

/** gm_session_explain() - set the message for an @err from gm_session_ioctl() of @request. */
int gm_session_explain(int err, unsigned long request, const char *name);

/**
 * gm_control() - an ioctl on the control descriptor of whichever daemon serves the mount now.
 * @used: NULL, or on success receives a reference to the session
 */
int gm_control(struct gpumem *mount, const char *name, unsigned long request, void *argument,
	       struct gm_session **used);

/** gm_timeout_is_own() - whether @timeout_ms overrides the mount's wait=; if so, sets @own_ms. */
bool gm_timeout_is_own(int timeout_ms, uint32_t *own_ms);

/* wire.c */

/** struct gm_call - a request on the socket. The caller closes the @fd_count descriptors. */
struct gm_call {
	struct gm_wire_request request;
	const struct gm_wire_wish *items;
	struct gm_wire_reply reply;
	struct gm_fd *fds; /* room for the @request.count of an EXPORT, or SUBSCRIBE's two */
	unsigned int fd_count;
	struct gm_waiter *waiter;
	LIST_ENTRY(gm_call) link;
};

int gm_wire_connect(struct gpumem *mount, struct gm_session *session);

/** gm_wire_call() - send, and wait for the reply. A signal cancels an ACQUIRE. Silent. */
int gm_wire_call(struct gm_session *session, struct gm_call *call);

/** gm_wire_is_up() - whether the daemon still has its end of the connection. */
bool gm_wire_is_up(const struct gm_session *session);

/* gpu.c */

/** struct gm_card - a GPU as this process sees it. @context is set once, under the lock. */
struct gm_card {
	const struct gm_driver *driver;
	char uuid[GM_UUID_SIZE];
	int ordinal;
	CUdevice device;
	CUcontext context;
	bool host_pointers;
};

/** gm_gpu_bit() - a GPU's bit in a mask. GPUs that share a bit are paused and drained together. */
static inline uint64_t gm_gpu_bit(int ordinal)
{
	return UINT64_C(1) << (ordinal & 63);
}

struct gm_cuda_state {
	struct gm_driver driver;
	unsigned int epoch;
	int count;
	struct gm_card cards[];
};

void gm_cuda_end(struct gm_cuda_state *cuda);

/** gm_card_of_device() - find @device's GPU. It initializes the driver, but makes no context. */
int gm_card_of_device(struct gpumem *mount, const struct gm_session *session, unsigned int device,
		      struct gm_card **card);
int gm_card_of_ordinal(struct gpumem *mount, int ordinal, struct gm_card **card);

/** gm_card_find() - gm_card_of_device() for whichever daemon serves the mount now. */
int gm_card_find(struct gpumem *mount, unsigned int device, struct gm_card **card);

/** gm_card_retain() - retain the GPU's primary context until the process exits. */
int gm_card_retain(struct gm_card *card, const char *name);

/**
 * gm_card_push() - make the GPU's primary context current until gm_card_leave(). Silent.
 *
 * It also relaxes the thread's capture mode, so that our driver calls do not invalidate the
 * program's graph captures unless they wait for a capturing stream.
 */
CUresult gm_card_push(const struct gm_card *card);
void gm_card_leave(const struct gm_card *card);

/** gm_card_enter() - gm_card_push(), but first recreate the context if it has been reset. */
int gm_card_enter(const struct gm_card *card, const char *name);

/** gm_card_wait() - wait for all work queued in the GPU's primary context. Silent. */
CUresult gm_card_wait(const struct gm_card *card);

/** gm_cuda_check() - 0, or the errno and the message for the @code that @call gave. */
int gm_cuda_check(const struct gm_driver *driver, const char *name, const char *call,
		  CUresult code);

#define GM_CUDA(driver, name, call, ...) \
	gm_cuda_check(driver, name, #call, (driver)->call(__VA_ARGS__))

/* loader.c */

/** gm_loader_open() - load the driver that suits @session's daemon. */
int gm_loader_open(const struct gpumem *mount, const struct gm_session *session,
		   struct gm_driver *driver);

/* file.c */

/** gm_file_open() - gm_fd_open() with a message, which for ENOENT suggests gpumem load. */
int gm_file_open(struct gm_fd *fd, const char *path, int flags);

/** gm_file_ioctl() - ioctl on a file, reopening it for writing if the daemon requires that. */
int gm_file_ioctl(int fd, const char *name, unsigned long request, void *argument);

void gm_stat_convert(struct gpumem_stat *to, const struct gpumem_ioc_stat *from);

/* buffer.c */

/**
 * struct gpumem_buffer - an attachment and its mapping.
 * @id: the attachment's number on @session's connection
 * @base: where the first extent is mapped. @front bytes of addresses are reserved before it, and
 *   @reserved from it on, of which the first @mapped are mapped.
 * @margin: whether it reserves spare addresses on both sides, for gpumem_rebind()
 * @gpus: the mask of those that can use it
 * @lease: NULL unless it is swappable and not released. Changing it needs the claim too.
 * @askers: the uses that are waiting for the daemon to bring it in
 * @barred: the threads that wait for it to have no use, the first of them since @barred_ns
 * @mark: for finding repeats in a list
 * @name: its original path, for messages
 */
struct gpumem_buffer {
	struct gpumem *mount;
	struct gm_session *session;
	struct gm_card *card;
	uint64_t id, handle, generation, size;
	uint32_t start;
	CUdeviceptr base;
	uint64_t front, reserved;
	bool margin;
	atomic_uint flags;
	/* Only the thread that has claimed the buffer may use these. */
	uint64_t mapped, version;
	CUmemAccessDesc *grants;
	size_t grant_count;
	struct gpumem_buffer *next_claimed;
	CUevent event; /* what gpumem_free_async() waits for */
	unsigned long disposal; /* passed to gm_attachment_end() after the wait */
	/* These are under the lock. */
	char *published;
	struct gm_lease *lease;
	uint64_t gpus, barred_ns, mark;
	unsigned int uses, askers, barred;
	bool claimed, listed;
	LIST_ENTRY(gpumem_buffer) link;
	TAILQ_ENTRY(gpumem_buffer) deferred;
	SLIST_ENTRY(gpumem_buffer) stranded;
	char name[];
};

/** gm_attachment_list() - make a new buffer known to gpumem_locate(). */
void gm_attachment_list(struct gpumem_buffer *buffer);

/**
 * gm_attachment_claim() - wait for the sole right to change all the buffers. No use begins until
 * gm_attachment_unclaim(), but those under way go on.
 * @first: receives a list through @next_claimed, in order, with no buffer twice
 */
int gm_attachment_claim(struct gpumem_buffer *const *buffers, size_t count,
			struct gpumem_buffer **first);
void gm_attachment_unclaim(struct gpumem_buffer *first);

/** gm_attachment_claim_unused() - gm_attachment_claim(), once the buffers have no use. */
int gm_attachment_claim_unused(struct gpumem_buffer *const *buffers, size_t count,
			       struct gpumem_buffer **first);

/** gm_attachment_leased_at() - the lease of @session that holds @address, or NULL. */
struct gpumem_buffer *gm_attachment_leased_at(const struct gm_session *session, uint64_t address);

uint64_t gm_buffer_granule(const struct gpumem_buffer *buffer);

#define gm_for_each_claimed(buffer, first) \
	for ((buffer) = (first); (buffer); (buffer) = (buffer)->next_claimed)

/**
 * gm_attachment_end() - unmap and free a buffer that the GPU has finished with. Silent.
 * @disposal: the ioctl that releases or finalizes it, if it is a temporary
 */
void gm_attachment_end(struct gpumem_buffer *buffer, unsigned long disposal);

/* copy.c */

/**
 * gm_copy_begin() - check a copy's range, and begin a use of @buffer and of @source, if not NULL.
 *
 * Return: as gpumem_use_begin().
 */
int gm_copy_begin(struct gpumem_buffer *buffer, uint64_t offset, size_t size, bool write,
		  struct gpumem_buffer *source);

/* use.c and lease.c; the rest of those is in lease.h */

/**
 * gm_use_pause() - say that this thread may wait for room until gm_use_resume().
 *
 * The room may have to come from a lease of this process, whose recall waits for the thread's own
 * uses. So if the wait goes on, those stop counting as open. A short call leaves a capture whole.
 */
void gm_use_pause(void);
void gm_use_resume(void);

/** gm_lease_resume() - make a claimed buffer that is acquired and mapped a lease. */
int gm_lease_resume(struct gpumem_buffer *buffer);

/** gm_lease_release() - release a claimed, unused lease that the GPU has finished with. */
int gm_lease_release(struct gpumem_buffer *buffer);

/** gm_lease_withdraw() - with the lock, keep uses and recalls off a buffer that is to be freed. */
void gm_lease_withdraw(struct gpumem_buffer *buffer);

/** gm_lease_free() - free the buffer's lease, if any, once the daemon has forgotten it. Silent. */
void gm_lease_free(struct gpumem_buffer *buffer);

/* defer.c */

/** gm_free_async() - gpumem_free_async(), with the @disposal of gm_attachment_end(). */
int gm_free_async(struct gpumem_buffer *buffer, CUstream stream, unsigned long disposal);

/* attach.c */

/** gm_attach_own() - attach a file by its handle, and use @name as the buffer's path. */
int gm_attach_own(struct gpumem *mount, const char *name, uint64_t handle, unsigned int flags,
		  struct gpumem_buffer **buffer);

/** gm_attach_bare() - a buffer for @fd that is writable if @like is, and holds nothing yet. */
int gm_attach_bare(const struct gpumem_buffer *like, int fd, struct gpumem_buffer **buffer);

/* mapping.c */

/** gm_mapping_is_sane() - whether a reply's description of a file agrees with itself. */
bool gm_mapping_is_sane(const struct gm_wire_reply *file);

/** gm_mapping_reserve() - reserve addresses for @file, or check that it fits those reserved. */
int gm_mapping_reserve(struct gpumem_buffer *buffer, const struct gm_wire_reply *file);

/** gm_mapping_make() - map an acquired attachment, at its old address if it has one. */
int gm_mapping_make(struct gpumem_buffer *buffer);

/** gm_mapping_clear() - unmap, but keep the address. Silent. */
CUresult gm_mapping_clear(struct gpumem_buffer *buffer);

/** gm_mapping_add_grant() - let the GPU @ordinal use this mapping, and later ones. */
int gm_mapping_add_grant(struct gpumem_buffer *buffer, int ordinal);

/**
 * gm_mapping_wait() - wait for the work queued on each GPU that can use the buffer. Silent.
 * @synced: the last GPU waited for, initially NULL; it saves waiting again for the next buffer
 *
 * Return: a sticky error only if no work is left, since a failed context skips what it has queued.
 */
CUresult gm_mapping_wait(const struct gpumem_buffer *buffer, const struct gm_card **synced);

/** gm_mapping_sync() - gm_mapping_wait(), but it returns an errno and sets the message. */
int gm_mapping_sync(const struct gpumem_buffer *buffer, const struct gm_card **synced);

#pragma GCC visibility pop

#endif

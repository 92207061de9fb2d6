/* SPDX-License-Identifier: Apache-2.0 */
/*
 * All that the core asks of hardware. Any thread may make any call, with no core lock held.
 *
 * Calls return 0 or a negative errno: -ENOSPC when the device is out of memory, -ENOMEM when the
 * host is, -ENODEV once the GPU is lost for good, and -EIO otherwise. A call that fails leaves
 * nothing behind, and no copy running.
 */
#ifndef GM_CORE_BACKEND_H
#define GM_CORE_BACKEND_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct gm_gpu; /* a physical GPU; several devices may share one */
struct gm_fence; /* a copy under way */

/** struct gm_memory - one driver handle, mapped alone. */
struct gm_memory {
	uint64_t address;
	uint64_t size;
	uint64_t handle; /* the back end's */
	unsigned int progress; /* the back end's: how far a release has come */
};

/** struct gm_host - a page-aligned host mapping that copies start or end in. */
struct gm_host {
	char *base;
	size_t size;
	bool file_backed; /* cannot be pinned; used only in swaps */
	bool shared; /* a memfd, which has huge pages only if they are asked for one by one */
	bool in_parts; /* pinned a part at a time, as swaps reach it; used only in swaps */
	bool populate; /* all of it will be written, so host_prepare() faults it in */
	void *pin; /* the back end's; NULL at first */
};

enum gm_transfer_kind {
	GM_UPLOAD, /* data -> address */
	GM_DOWNLOAD, /* address -> data */
	GM_SWAP_IN, /* like the two above, on streams of their own and in small pieces */
	GM_SWAP_OUT,
	GM_ZERO, /* zeros -> address */
	GM_MOVE, /* source -> address; the two do not overlap */
};

/** struct gm_transfer - one copy. Each side lies within one gm_memory or gm_host. */
struct gm_transfer {
	enum gm_transfer_kind kind;
	uint64_t address;
	size_t size;
	struct gm_host *host;
	char *data; /* inside @host */
	const void *request; /* swaps of one request go in order, and requests take turns */
	uint64_t source;
	struct gm_gpu *source_gpu; /* the same GPU, or one that it reaches() */
	const struct gm_memory *source_memory; /* what @source lies in, for a peer's grant */
};

struct gm_backend {
	/* Counted. The first open makes the context and streams, and the last close ends them. */
	int (*open)(struct gm_gpu *gpu);
	void (*close)(struct gm_gpu *gpu);

	/* What the driver has free. On a GPU that is not open it may give the last known figure. */
	int (*free_bytes)(struct gm_gpu *gpu, uint64_t *bytes);

	/* The same, but fresh, even if that takes a brief context. It becomes the last known. */
	int (*probe)(struct gm_gpu *gpu, uint64_t *bytes);

	/* Whether a GM_MOVE on @gpu can read memory of another GPU. No driver call. */
	bool (*reaches)(struct gm_gpu *gpu, struct gm_gpu *source);

	/* What the GPU is called in every process, in under 48 bytes. No driver call. */
	const char *(*name)(struct gm_gpu *gpu);

	/* Move the calling thread next to the GPU, where the machine says which CPUs those are. */
	void (*bind_thread)(struct gm_gpu *gpu);

	/* Forget a mapping that no copy uses, or ever did, before it is unmapped. */
	void (*host_forget)(struct gm_gpu *any, struct gm_host *host);

	/* The rest need the GPU open. */

	/*
	 * Have a mapping's new pages come from the GPU's node, and pin it, or its first part.
	 * Copies work even after false.
	 */
	bool (*host_prepare)(struct gm_gpu *gpu, struct gm_host *host);

	/* @size is a multiple of the granularity. The contents are arbitrary. */
	int (*create)(struct gm_gpu *gpu, uint64_t size, struct gm_memory *memory);

	/* After an error other than -ENODEV, call it again: it goes on where it stopped. */
	int (*release)(struct gm_gpu *gpu, struct gm_memory *memory);

	/* A close-on-exec descriptor that another process can import. */
	int (*export)(struct gm_gpu *gpu, const struct gm_memory *memory, int *fd);

	/* Like create(), for exported memory. @fd stays the caller's. It cannot be exported again.
	 */
	int (*import)(struct gm_gpu *gpu, int fd, uint64_t size, struct gm_memory *memory);

	/*
	 * Start a copy and return at once; @transfer need not outlive the call. Copies are not
	 * ordered among themselves. A host mapping that is not pinned yet is pinned here.
	 */
	int (*submit)(struct gm_gpu *gpu, const struct gm_transfer *transfer,
		      struct gm_fence **fence);

	/*
	 * Return -EAGAIN if the copy still runs and @wait is false. Any other result is the copy's
	 * own: it has stopped touching memory, and the fence is gone. One thread at a time asks.
	 */
	int (*finish)(struct gm_gpu *gpu, struct gm_fence *fence, bool wait);
};

#endif

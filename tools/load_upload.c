// SPDX-License-Identifier: Apache-2.0
/*
 * gpumem load: moving one file's bytes. A large file is attached, and threads take turns at its
 * chunks. Each has two pinned buffers, and reads into one while the other is being uploaded.
 */
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#include "fs/safetensors.h"
#include "tools/load.h"

#define CHUNK (2u << 20)
/* Below this, attaching costs more than it saves, and would give each file a granule to itself. */
#define SMALL_FILE (8u << 20)
#define THREAD_SHARE                                                                \
	(32u << 20) /* a thread with less to do would not repay pinning its buffers \
		     */
#define FUSE_CHUNK (1u << 20)
#define LFS_POINTER "version https://git-lfs"

struct transfer {
	struct gm_load *load;
	const struct gm_load_item *item;
	int fd, copy; /* the source, and its copy once that is open */
	uint64_t size;
	struct gpumem_buffer *buffer;
	_Atomic uint64_t next; /* the first offset that no thread has taken */
	atomic_bool failed;
};

struct worker {
	struct transfer *transfer;
	unsigned int number;
	pthread_t thread;
};

/* Only the first thread to fail speaks. */
static bool is_first_failure(struct transfer *transfer)
{
	return !atomic_exchange(&transfer->failed, true);
}

static bool check(struct transfer *transfer, int err)
{
	if (err < 0 && is_first_failure(transfer))
		gm_load_check(err, transfer->item->source);
	return err >= 0;
}

static bool has_changed(struct transfer *transfer)
{
	return is_first_failure(transfer) &&
	       gm_load_fail(transfer->item->source, "changed while it was read; load it again");
}

static bool read_fully(struct transfer *transfer, char *data, size_t size, uint64_t offset)
{
	for (size_t done = 0; done < size;) {
		ssize_t got = pread(transfer->fd, data + done, size - done, (off_t)(offset + done));

		if (gm_load_signal)
			return false;
		if (got < 0)
			return is_first_failure(transfer) &&
			       gm_load_fail(transfer->item->source, "%m");
		if (!got)
			return has_changed(transfer);
		done += (size_t)got;
	}
	return true;
}

static bool send_chunk(struct transfer *transfer, struct gpumem_stage **stage, uint64_t offset)
{
	struct gm_load *load = transfer->load;
	size_t size = MIN(CHUNK, transfer->size - offset);
	int err = *stage ? gpumem_stage_wait(*stage) :
			   gpumem_stage_new(load->mount, load->device, CHUNK, stage);

	if (!check(transfer, err) || !read_fully(transfer, gpumem_stage_data(*stage), size, offset))
		return false;
	load->done_bytes += size;
	return check(transfer, gpumem_stage_upload(*stage, transfer->buffer, offset, size));
}

static void *work(void *data)
{
	const struct worker *worker = data;
	struct transfer *transfer = worker->transfer;
	struct gpumem_stage **stages = transfer->load->stages[worker->number];

	for (unsigned int turn = 0; !transfer->failed; turn ^= 1) {
		uint64_t offset = atomic_fetch_add(&transfer->next, CHUNK);

		if (offset >= transfer->size || !send_chunk(transfer, &stages[turn], offset))
			break;
		if (!worker->number)
			gm_load_progress(transfer->load);
	}
	for (int i = 0; i < 2; i++)
		if (stages[i])
			check(transfer, gpumem_stage_wait(stages[i]));
	return NULL;
}

static bool upload_direct(struct transfer *transfer, const char *path)
{
	unsigned int jobs =
		(unsigned int)MIN(transfer->load->jobs, transfer->size / THREAD_SHARE + 1);
	struct worker workers[GM_LOAD_MAX_JOBS] = { { .transfer = transfer } };
	unsigned int started = 1;

	if (!check(transfer,
		   gpumem_attach(transfer->load->mount, path, GPUMEM_WRITE, &transfer->buffer)))
		return false;
	/* This thread works too, so a thread that cannot be started costs only speed. */
	for (; started < jobs; started++) {
		workers[started] = (struct worker){ .transfer = transfer, .number = started };
		if (pthread_create(&workers[started].thread, NULL, work, &workers[started]))
			break;
	}
	work(&workers[0]);
	while (--started)
		pthread_join(workers[started].thread, NULL);
	check(transfer, gpumem_detach(transfer->buffer));
	return !transfer->failed && !gm_load_signal;
}

static bool write_failed(const struct transfer *transfer)
{
	bool full = errno == ENOSPC || errno == EFBIG;

	return gm_load_fail(transfer->item->source, "cannot store it: %m%s",
			    full ? "; 'gpumem df' shows what holds the memory" : "");
}

static bool write_through(struct transfer *transfer, int fd)
{
	static char data[FUSE_CHUNK];

	for (uint64_t offset = 0; offset < transfer->size;) {
		size_t size = MIN(sizeof(data), transfer->size - offset);
		ssize_t written;

		if (!read_fully(transfer, data, size, offset))
			return false;
		written = write(fd, data, size);
		if (written < 0)
			return write_failed(transfer);
		offset += (uint64_t)written;
		transfer->load->done_bytes += (uint64_t)written;
		gm_load_progress(transfer->load);
	}
	return true;
}

static bool pin_if_asked(struct transfer *transfer, const char *path)
{
	return !transfer->load->pin || check(transfer, gpumem_pin(path));
}

static bool open_copy(struct transfer *transfer, const char *path, int flags)
{
	transfer->copy = open(path, flags | O_CLOEXEC, 0600);
	return transfer->copy >= 0 || write_failed(transfer);
}

static bool upload_small(struct transfer *transfer, const char *path)
{
	return open_copy(transfer, path, O_WRONLY | O_CREAT | O_EXCL) &&
	       write_through(transfer, transfer->copy) && pin_if_asked(transfer, path);
}

static bool upload_large(struct transfer *transfer, const char *path, uint32_t start)
{
	int err = gpumem_create(transfer->load->mount, path, transfer->size, start, 0600, NULL);

	return check(transfer, err) && pin_if_asked(transfer, path) &&
	       upload_direct(transfer, path) && open_copy(transfer, path, O_RDONLY);
}

static bool is_lfs_pointer(const char *source, const char *head)
{
	const char *suffix = strrchr(source, '.');

	/* A clone may leave out the other formats on purpose. */
	return suffix && !strcmp(suffix, ".safetensors") && !strcmp(head, LFS_POINTER);
}

static bool is_as_listed(struct transfer *transfer)
{
	const struct stat *listed = &transfer->item->stat;
	struct stat now;

	return (!fstat(transfer->fd, &now) && now.st_size == listed->st_size &&
		!memcmp(&now.st_mtim, &listed->st_mtim, sizeof(now.st_mtim))) ||
	       has_changed(transfer);
}

static bool upload(struct transfer *transfer, const char *path)
{
	char head[sizeof(LFS_POINTER)] = "";
	size_t size = MIN(sizeof(head) - 1, transfer->size);

	if (!read_fully(transfer, head, size, 0))
		return false;
	if (is_lfs_pointer(transfer->item->source, head))
		return gm_load_fail(transfer->item->source,
				    "is a Git LFS pointer, not the weights; run 'git lfs pull'");
	if (transfer->size < SMALL_FILE)
		return upload_small(transfer, path);
	posix_fadvise(transfer->fd, 0, 0, POSIX_FADV_SEQUENTIAL);
	return upload_large(transfer, path, gm_safetensors_start(head, size));
}

int gm_load_upload(struct gm_load *load, const struct gm_load_item *item, const char *path)
{
	struct transfer transfer = {
		.load = load,
		.item = item,
		.fd = open(item->source, O_RDONLY | O_NONBLOCK | O_CLOEXEC),
		.copy = -1,
		.size = (uint64_t)item->stat.st_size,
	};
	bool ok;

	if (transfer.fd < 0) {
		gm_load_fail(item->source, "%m");
		return -1;
	}
	ok = upload(&transfer, path) && is_as_listed(&transfer);
	close(transfer.fd);
	if (!ok && transfer.copy >= 0)
		close(transfer.copy);
	return ok ? transfer.copy : -1;
}

void gm_load_upload_end(struct gm_load *load)
{
	for (unsigned int i = 0; i < load->jobs; i++) {
		gpumem_stage_free(load->stages[i][0]);
		gpumem_stage_free(load->stages[i][1]);
	}
}

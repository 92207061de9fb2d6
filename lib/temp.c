// SPDX-License-Identifier: Apache-2.0
/* Temporaries: files that are deleted with their client, unless it publishes them. */
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "lib/internal.h"

int gpumem_temp_new(struct gpumem *mount, unsigned int device, uint64_t count, uint64_t size,
		    uint32_t start, uint64_t *handle)
{
	struct gpumem_ioc_alloc alloc = {
		.device = device,
		.count = count,
		.size = size,
		.start = start,
	};
	int err = gm_control(mount, gm_name_device(mount, device).text, GPUMEM_IOC_ALLOC, &alloc,
			     NULL);

	if (!err)
		*handle = alloc.handle;
	return err;
}

static int find_folder(struct gpumem *mount, unsigned int device, unsigned int flags,
		       struct gm_name *path)
{
	struct gpumem_ioc_directory folder = { .flags = flags, .device = device };
	size_t used;
	int err;

	*path = gm_name_device(mount, device);
	err = gm_control(mount, path->text, GPUMEM_IOC_DIRECTORY, &folder, NULL);
	used = strlen(path->text);
	snprintf(path->text + used, sizeof(path->text) - used, "/%.*s", (int)sizeof(folder.name),
		 folder.name);
	return err;
}

static int find_file(struct gpumem *mount, uint64_t handle, struct gm_name *path)
{
	int err = find_folder(mount, GPUMEM_IOC_HANDLE_DEVICE(handle), 0, path);
	size_t used = strlen(path->text);

	snprintf(path->text + used, sizeof(path->text) - used, "/%016" PRIx64, handle);
	return err;
}

int gpumem_temp_dir(struct gpumem *mount, unsigned int device, char *path, size_t size)
{
	struct gm_name found;

	return find_folder(mount, device, 0, &found) ?: gm_text_copy(path, size, found.text);
}

int gpumem_temp_keep(struct gpumem *mount, unsigned int device)
{
	struct gm_name found;

	return find_folder(mount, device, GPUMEM_IOC_KEEP, &found);
}

int gpumem_temp_path(struct gpumem *mount, uint64_t handle, char *path, size_t size)
{
	struct gm_name found;

	return find_file(mount, handle, &found) ?: gm_text_copy(path, size, found.text);
}

/* Return: the value that @request gives, or an error. */
static int ask(struct gpumem *mount, unsigned long request, uint64_t handle, uint64_t generation)
{
	struct gpumem_ioc_file file = { .handle = handle, .generation = generation };

	return gm_control(mount, gm_name_handle(mount, handle).text, request, &file, NULL) ?:
		       (int)file.value;
}

int gpumem_temp_free(struct gpumem *mount, uint64_t handle)
{
	return ask(mount, GPUMEM_IOC_RELEASE, handle, 0);
}

int gpumem_temp_finalize(struct gpumem *mount, uint64_t handle, uint64_t generation)
{
	return ask(mount, GPUMEM_IOC_FINALIZE, handle, generation);
}

int gpumem_temp_is_finalized(struct gpumem *mount, uint64_t handle, uint64_t generation)
{
	return ask(mount, GPUMEM_IOC_IS_FINALIZED, handle, generation);
}

int gpumem_lookup(struct gpumem *mount, uint64_t handle, uint64_t generation,
		  struct gpumem_stat *stat)
{
	struct gpumem_ioc_stat answer = { .handle = handle, .generation = generation };
	int err = gm_control(mount, gm_name_handle(mount, handle).text, GPUMEM_IOC_STAT, &answer,
			     NULL);

	if (!err)
		gm_stat_convert(stat, &answer);
	return err;
}

/* Nothing holds a new temporary, so a waiting lease may take its room before it is attached. */
static int attach_new(struct gpumem *mount, const char *name, uint64_t handle, int timeout_ms,
		      struct gpumem_buffer **buffer)
{
	int err = gm_attach_own(mount, name, handle, GPUMEM_WRITE, buffer);

	if (err != -ENOSPC || timeout_ms == GPUMEM_MOUNT_WAIT)
		return err;
	err = gm_attach_own(mount, name, handle, GPUMEM_WRITE | GPUMEM_SWAPPABLE, buffer);
	if (err)
		return err;
	err = gpumem_make_firm(buffer, 1, timeout_ms);
	if (err)
		gpumem_detach(*buffer);
	return err;
}

int gpumem_alloc_wait(struct gpumem *mount, unsigned int device, uint64_t size, uint32_t start,
		      int timeout_ms, struct gpumem_buffer **buffer)
{
	struct gpumem_ioc_alloc alloc = {
		.device = device, .count = 1, .size = size, .start = start
	};
	const uint64_t deadline = gm_deadline(timeout_ms);
	struct gm_name path = gm_name_device(mount, device);
	struct gm_session *session;
	int err;

	if (gm_timeout_is_own(timeout_ms, &alloc.timeout_ms))
		alloc.flags = GPUMEM_IOC_TIMEOUT;
	err = gm_control(mount, path.text, GPUMEM_IOC_ALLOC, &alloc, &session);
	if (err)
		return err;
	if (timeout_ms > 0)
		timeout_ms = gm_deadline_left(deadline, timeout_ms);
	err = find_file(mount, alloc.handle, &path) ?:
		      attach_new(mount, path.text, alloc.handle, timeout_ms, buffer);
	if (err)
		gm_session_ioctl(session, GPUMEM_IOC_RELEASE,
				 &(struct gpumem_ioc_file){ .handle = alloc.handle });
	else
		(*buffer)->flags |= GPUMEM_BUFFER_TEMPORARY;
	gm_session_put(session);
	return err;
}

int gpumem_alloc(struct gpumem *mount, unsigned int device, uint64_t size, uint32_t start,
		 struct gpumem_buffer **buffer)
{
	return gpumem_alloc_wait(mount, device, size, start, GPUMEM_MOUNT_WAIT, buffer);
}

static int move_out(struct gpumem_buffer *buffer, const char *path, unsigned int mode,
		    unsigned int flags)
{
	const unsigned int how = flags & GPUMEM_NO_REPLACE ? RENAME_NOREPLACE : 0;

	if (chmod(buffer->name, mode)) {
		if (errno != ENOENT)
			return gm_error(gm_errno(), buffer->name);
		return gm_error_say(-ENOENT, buffer->name,
				    "it was deleted, moved or lost with its daemon; make it again");
	}
	if (!renameat2(AT_FDCWD, buffer->name, AT_FDCWD, path, how))
		return 0;
	if (errno == EXDEV)
		return gm_error_say(
			-EXDEV, path, "not on the temporary's device; publish under %s",
			gm_name_device(buffer->mount, gpumem_buffer_device(buffer)).text);
	return gm_error_making(gm_errno(), path);
}

static int publish(struct gpumem_buffer *buffer, const char *path, unsigned int mode,
		   unsigned int flags)
{
	const struct gm_card *synced = NULL;
	char *published;
	int err;

	if (!(buffer->flags & GPUMEM_BUFFER_TEMPORARY))
		return gm_error_say(-EINVAL, buffer->name, "not a temporary; use rename()");
	published = strdup(path);
	if (!published)
		return gm_error(-ENOMEM, path);
	err = gm_mapping_sync(buffer, &synced) ?: move_out(buffer, path, mode, flags);
	if (err) {
		free(published);
		return err;
	}
	gm_process_lock();
	buffer->published = published;
	buffer->flags &= ~GPUMEM_BUFFER_TEMPORARY;
	gm_process_unlock();
	return 0;
}

int gpumem_publish(struct gpumem_buffer *buffer, const char *path, unsigned int mode,
		   unsigned int flags)
{
	struct gpumem_buffer *claimed;
	int err = gm_error_flags(flags, GPUMEM_NO_REPLACE, path);

	if (!err)
		err = gm_attachment_claim(&buffer, 1, &claimed);
	if (err)
		return err;
	err = publish(buffer, path, mode, flags);
	gm_attachment_unclaim(claimed);
	return err;
}

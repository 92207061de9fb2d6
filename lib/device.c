// SPDX-License-Identifier: Apache-2.0
/* Finding a mount's devices by path, UUID or ordinal, and reading their files in sys/. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/path.h"
#include "lib/internal.h"

#define MAX_KEYS 256

struct gpumem_device {
	char text[65536];
	size_t used, count;
	struct {
		const char *key, *value;
	} entries[MAX_KEYS];
};

int gpumem_device_count(struct gpumem *mount)
{
	struct gm_session *session;
	int result = gm_session_get(mount, true, &session);

	if (result)
		return result;
	result = (int)session->info.devices;
	gm_session_put(session);
	return result;
}

int gpumem_device_of_path(struct gpumem *mount, const char *path)
{
	size_t length = strlen(mount->root);
	char real[PATH_MAX];
	int device, err = gm_mount_resolve(path, real);

	if (err)
		return gm_error(err, path);
	if (!gm_path_within(real, mount->root))
		return gm_error_say(-EXDEV, path, "not in the mount at %s; use a path under that",
				    mount->root);
	if (sscanf(real + length, "/dev%4d", &device) != 1)
		return gm_error_say(-ENODEV, path, "not on a device; use a path under %s/dev0",
				    mount->root);
	return device;
}

static const char *digits_of(const char *uuid)
{
	return !strncasecmp(uuid, "GPU-", 4) || !strncasecmp(uuid, "MIG-", 4) ? uuid + 4 : uuid;
}

int gpumem_device_of_uuid(struct gpumem *mount, const char *uuid)
{
	struct gm_session *session;
	int found = -1, err = gm_session_get(mount, true, &session);

	if (err)
		return err;
	for (int i = (int)session->info.devices - 1; i >= 0; i--)
		if (!strcasecmp(digits_of(uuid), digits_of(session->uuids[i])))
			found = i;
	gm_session_put(session);
	if (found < 0)
		return gm_error_say(-ENODEV, mount->root,
				    "no device lies on %.64s; see sys/by-uuid, and the mount's "
				    "devices= option",
				    uuid);
	return found;
}

int gpumem_device_of_ordinal(struct gpumem *mount, int ordinal)
{
	struct gm_card *card;

	return gm_card_of_ordinal(mount, ordinal, &card) ?:
							   gpumem_device_of_uuid(mount, card->uuid);
}

int gpumem_device_ordinal(struct gpumem *mount, unsigned int device)
{
	struct gm_card *card;

	return gm_card_find(mount, device, &card) ?: card->ordinal;
}

static int append_file(struct gpumem_device *snapshot, const struct gpumem *mount,
		       unsigned int device, const char *file)
{
	struct gm_name path;
	struct gm_fd fd;
	ssize_t got;
	int err;

	snprintf(path.text, sizeof(path.text), "%s/sys/dev%u/%s", mount->root, device, file);
	err = gm_fd_open(&fd, path.text, O_RDONLY, 0);
	if (err == -ENOENT)
		return gm_error_say(-ENODEV, gm_name_device(mount, device).text, GM_NO_SUCH_DEVICE);
	if (err)
		return gm_error(err, path.text);
	while ((got = read(fd.number, snapshot->text + snapshot->used,
			   sizeof(snapshot->text) - 1 - snapshot->used)) > 0)
		snapshot->used += got;
	err = got ? gm_errno() : 0;
	gm_fd_close(&fd);
	return gm_error(err, path.text);
}

static void split(struct gpumem_device *snapshot)
{
	char *rest, *line = strtok_r(snapshot->text, "\n", &rest);

	for (; line && snapshot->count < MAX_KEYS; line = strtok_r(NULL, "\n", &rest)) {
		snapshot->entries[snapshot->count].key = strsep(&line, " ");
		snapshot->entries[snapshot->count++].value = line ?: "";
	}
}

int gpumem_device_read(struct gpumem *mount, unsigned int device, struct gpumem_device **result)
{
	struct gpumem_device *snapshot = calloc(1, sizeof(*snapshot));
	int err;

	if (!snapshot)
		return gm_error(-ENOMEM, mount->root);
	err = append_file(snapshot, mount, device, "info");
	if (!err)
		err = append_file(snapshot, mount, device, "stats");
	if (err) {
		free(snapshot);
		return err;
	}
	split(snapshot);
	*result = snapshot;
	return 0;
}

const char *gpumem_device_key(const struct gpumem_device *snapshot, size_t n)
{
	return n < snapshot->count ? snapshot->entries[n].key : NULL;
}

const char *gpumem_device_text(const struct gpumem_device *snapshot, const char *key)
{
	for (size_t i = 0; i < snapshot->count; i++)
		if (!strcmp(snapshot->entries[i].key, key))
			return snapshot->entries[i].value;
	return NULL;
}

int gpumem_device_number(const struct gpumem_device *snapshot, const char *key, uint64_t *value)
{
	const char *text = gpumem_device_text(snapshot, key);
	uint64_t number;

	if (!text)
		return gm_error_say(-ENOENT, key, "no such key; see sys/devN/info and stats");
	if (!*text || text[strspn(text, "0123456789")])
		return gm_error_say(-EINVAL, key, "not a count; read it as text");
	errno = 0;
	number = strtoull(text, NULL, 10);
	if (errno)
		return gm_error_say(-EINVAL, key, "too large for 64 bits; read it as text");
	*value = number;
	return 0;
}

void gpumem_device_free(struct gpumem_device *snapshot)
{
	free(snapshot);
}

static int whole_device(struct gpumem *mount, unsigned int device, unsigned long request,
			uint64_t *count)
{
	struct gpumem_ioc_scope scope = { .device = device };
	int err = gm_control(mount, gm_name_device(mount, device).text, request, &scope, NULL);

	*count = scope.count;
	return err;
}

int gpumem_device_evict(struct gpumem *mount, unsigned int device)
{
	uint64_t left;

	return whole_device(mount, device, GPUMEM_IOC_EVICT_DEVICE, &left);
}

int gpumem_device_compact(struct gpumem *mount, unsigned int device)
{
	uint64_t returned;

	return whole_device(mount, device, GPUMEM_IOC_COMPACT, &returned);
}

int gpumem_sweep(struct gpumem *mount, unsigned int device)
{
	uint64_t freed;

	return whole_device(mount, device, GPUMEM_IOC_SWEEP, &freed) ?: (int)freed;
}

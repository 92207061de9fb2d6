// SPDX-License-Identifier: Apache-2.0
#include "fs/ioctl/ioctl.h"

#include <errno.h>
#include <stddef.h>

/* What a call needs before its handler runs. */
enum {
	CONTROL = 1 << 0, /* a control descriptor */
	ADMIN = 1 << 1, /* root or the mounting user */
	WRITER = 1 << 2, /* write access to its file */
	NO_VALUE = 1 << 3, /* of struct gpumem_ioc_file: @value is zero */
	ANY_DEVICE = 1 << 4, /* GPUMEM_IOC_ALL_DEVICES will do for a device */
	READ_ONLY = 1 << 5, /* it changes nothing, so a control descriptor may be read-only */
};

/* Every struct begins with its flags, and any timeout follows. An offset of 0 means "none". */
struct entry {
	unsigned int command;
	gm_handler *handler;
	uint16_t reserved, reserved_size;
	uint32_t flags;
	unsigned int needs;
	uint16_t device_at, file_at; /* of a device's number; of a handle and then a generation */
};

#define AT(type, member) offsetof(struct gpumem_ioc_##type, member)
#define CALL(NAME, name, type)                                  \
	GPUMEM_IOC_##NAME, gm_ioctl_##name, AT(type, reserved), \
		sizeof(((struct gpumem_ioc_##type *)0)->reserved)
#define ON_DEVICE(NAME, name, type) CALL(NAME, name, type), .device_at = AT(type, device)
#define ON_FILE(NAME, name, type) CALL(NAME, name, type), .file_at = AT(type, handle)
#define TIMED .flags = GPUMEM_IOC_TIMEOUT

static const struct entry table[] = {
	{ CALL(INFO, info, info), .needs = READ_ONLY },
	{ CALL(EXPLAIN, explain, explain), .needs = READ_ONLY },
	{ ON_DEVICE(DEVICE, device, device), .needs = READ_ONLY },
	{ ON_DEVICE(EVICT_DEVICE, evict_device, scope), .needs = CONTROL | ADMIN },
	{ ON_DEVICE(COMPACT, compact, scope), .needs = CONTROL | ADMIN },
	{ ON_DEVICE(MAKE_ROOM, make_room, room), .needs = CONTROL | ADMIN,
	  .flags = GPUMEM_IOC_DRY_RUN | GPUMEM_IOC_CLEAR_PINS | GPUMEM_IOC_KEEP },
	{ ON_DEVICE(END_HOLDS, end_holds, scope), .needs = CONTROL | ADMIN },
	{ CALL(DELETE_KILLS, delete_kills, mode), .needs = CONTROL },

	{ ON_FILE(STAT, stat, stat), .needs = READ_ONLY },
	{ ON_FILE(PIN, pin, file), TIMED, .needs = WRITER | NO_VALUE },
	{ ON_FILE(UNPIN, unpin, file), .needs = WRITER | NO_VALUE },
	{ ON_FILE(PREFETCH, prefetch, file), TIMED, .needs = NO_VALUE },
	{ ON_FILE(EVICT, evict, file), .needs = WRITER | NO_VALUE },
	{ ON_FILE(SET_START, set_start, file), TIMED, .needs = WRITER },
	{ ON_FILE(SHARE, share, file) },
	{ ON_FILE(TICKET, ticket, ticket), .flags = GPUMEM_IOC_WRITABLE },

	{ ON_DEVICE(ALLOC, alloc, alloc), TIMED, .needs = CONTROL },
	{ ON_FILE(RELEASE, release, file), .needs = CONTROL | NO_VALUE },
	{ ON_DEVICE(RELEASE_ALL, release_all, scope), .needs = CONTROL | ANY_DEVICE },
	{ ON_DEVICE(DIRECTORY, directory, directory), .flags = GPUMEM_IOC_KEEP, .needs = CONTROL },
	{ CALL(FINALIZE, finalize, file), .needs = CONTROL | NO_VALUE },
	{ CALL(IS_FINALIZED, is_finalized, file), .needs = CONTROL | READ_ONLY },
	{ ON_DEVICE(SWEEP, sweep, scope), .needs = CONTROL | ANY_DEVICE },

	{ CALL(PIN_SET, pin_set, set), .flags = GPUMEM_IOC_TIMEOUT | GPUMEM_IOC_MORE,
	  .needs = CONTROL },
	{ CALL(UNPIN_SET, unpin_set, unset), .needs = CONTROL },

	{ ON_DEVICE(PROGRAM, program, program), .flags = GPUMEM_IOC_SWAPPABLE, .needs = CONTROL },
	{ ON_FILE(LABEL, label, label), .needs = CONTROL },
	{ ON_DEVICE(PAUSE, pause, pause), .flags = GPUMEM_IOC_DRY_RUN, .needs = CONTROL },
	{ ON_DEVICE(RESUME, resume, pause), .flags = GPUMEM_IOC_DRY_RUN, .needs = CONTROL },
};

static const struct entry *find_entry(unsigned int command)
{
	for (size_t i = 0; i < sizeof(table) / sizeof(table[0]); i++)
		if (table[i].command == command)
			return &table[i];
	return NULL;
}

static const void *member(const struct gm_ioctl_call *call, size_t offset)
{
	return (const char *)call->arg + offset;
}

static bool is_well_formed(const struct gm_ioctl_call *call, const struct entry *entry)
{
	const uint32_t *flags = member(call, 0);
	const char *reserved = member(call, entry->reserved);

	for (size_t i = 0; i < entry->reserved_size; i++)
		if (reserved[i])
			return false;
	return !(*flags & ~entry->flags) && !(entry->needs & NO_VALUE && call->request->value);
}

static bool has_device(const struct gm_ioctl_call *call, const struct entry *entry)
{
	const uint32_t *device = member(call, entry->device_at);

	return *device < call->fs->device_count ||
	       (entry->needs & ANY_DEVICE && *device == GPUMEM_IOC_ALL_DEVICES);
}

/* The ioctl was made on the file's own descriptor. @id is a handle and a generation, or zeros. */
static int take_own_file(struct gm_ioctl_call *call, const struct entry *entry,
			 const uint64_t id[2])
{
	struct gm_alloc_stat stat;

	call->node = call->file->node;
	gm_alloc_stat(call->node->alloc, &stat);
	if (id[0] && id[0] != stat.handle)
		return -EINVAL;
	if (entry->needs & WRITER && !gm_file_is_writable(call->file) &&
	    !gm_fs_owns(call->fs, call->caller.uid, call->node))
		return -EACCES;
	return id[1] && id[1] != stat.generation ? -ESTALE : 0;
}

static int run_on_file(struct gm_ioctl_call *call, const struct entry *entry)
{
	const uint64_t *id = member(call, entry->file_at);
	struct gm_tree *tree = &call->fs->tree;
	int err;

	gm_tree_lock(tree);
	if (call->client)
		err = gm_ioctl_find(call, id[0], id[1], &call->node);
	else
		err = take_own_file(call, entry, id);
	if (!err)
		err = gm_node_open(call->node);
	gm_tree_unlock(tree);
	if (err)
		return err;

	err = entry->handler(call);

	gm_tree_lock(tree);
	gm_node_close(tree, call->node);
	gm_tree_unlock(tree);
	return err;
}

static int run(struct gm_ioctl_call *call, const struct entry *entry)
{
	return entry->file_at ? run_on_file(call, entry) : entry->handler(call);
}

/* A user who has too many calls waiting gets a timeout of 0. */
static int run_timed(struct gm_ioctl_call *call, const struct entry *entry, uint32_t timeout_ms)
{
	struct gm_quotas *quotas = &call->fs->quotas;
	bool may_wait = !gm_quota_take(quotas, call->caller.uid, GM_QUOTA_WAITS, 1);
	int err;

	call->op->own_wait = true;
	call->op->wait_ms = may_wait ? timeout_ms : 0;
	err = run(call, entry);
	if (may_wait)
		gm_quota_give(quotas, call->caller.uid, GM_QUOTA_WAITS, 1);
	return err;
}

static bool works_here(const struct gm_ioctl_call *call, const struct entry *entry)
{
	if (call->client)
		return true;
	if (entry->needs & CONTROL)
		return false;
	return !entry->file_at || (call->file && gm_node_is_file(call->file->node));
}

int gm_ioctl(struct gm_ioctl_call *call, unsigned int command)
{
	const struct entry *entry = find_entry(command);
	const uint32_t *head = call->arg;

	call->op->uid = call->caller.uid;
	if (!entry || !works_here(call, entry))
		return -ENOTTY;
	if (!is_well_formed(call, entry))
		return -EINVAL;
	if (entry->device_at && !has_device(call, entry))
		return -ENODEV;
	if (entry->needs & ADMIN && !gm_fs_is_admin(call->fs, call->caller.uid))
		return -EPERM;
	/*
	 * A read-only bind mount can refuse only the open, so changes need a writable descriptor.
	 */
	if (call->client && !(entry->needs & READ_ONLY) && !gm_file_is_writable(call->file))
		return -EBADF;
	return head[0] & GPUMEM_IOC_TIMEOUT ? run_timed(call, entry, head[1]) : run(call, entry);
}

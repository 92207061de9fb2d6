// SPDX-License-Identifier: Apache-2.0
/*
 * A run of ioctls. Each is four bytes, for the descriptor, the call's number, its size in words and
 * whether to mend it, and then that much of its struct. Handles and generations cannot be guessed,
 * so a small one stands for that of a file.
 */
#include <errno.h>

#include "fs/ioctl/ioctl.h"
#include "fs/sys/sys.h"
#include "fs/tree/label.h"
#include "tests/fuzz/daemon.h"

#define MAX_CALLS 32
#define FILES 4

#define AT(type, member) offsetof(struct gpumem_ioc_##type, member)
#define PLAIN(NAME, type) \
	GPUMEM_IOC_##NAME, AT(type, reserved), sizeof(((struct gpumem_ioc_##type *)0)->reserved)
#define ON_FILE(NAME, type) PLAIN(NAME, type), .handle_at = AT(type, handle)

static const struct kind {
	unsigned int command;
	size_t reserved_at, reserved_size, handle_at;
	bool for_admins;
} kinds[] = {
	{ PLAIN(INFO, info), 0, false },
	{ PLAIN(DEVICE, device), 0, false },
	{ PLAIN(EVICT_DEVICE, scope), .for_admins = true },
	{ PLAIN(COMPACT, scope), .for_admins = true },
	{ PLAIN(MAKE_ROOM, room), .for_admins = true },
	{ PLAIN(END_HOLDS, scope), .for_admins = true },
	{ ON_FILE(STAT, stat) },
	{ ON_FILE(PIN, file) },
	{ ON_FILE(UNPIN, file) },
	{ ON_FILE(PREFETCH, file) },
	{ ON_FILE(EVICT, file) },
	{ ON_FILE(SET_START, file) },
	{ ON_FILE(SHARE, file) },
	{ ON_FILE(TICKET, ticket) },
	{ PLAIN(ALLOC, alloc), 0, false },
	{ ON_FILE(RELEASE, file) },
	{ PLAIN(RELEASE_ALL, scope), 0, false },
	{ PLAIN(DIRECTORY, directory), 0, false },
	{ ON_FILE(FINALIZE, file) },
	{ ON_FILE(IS_FINALIZED, file) },
	{ PLAIN(SWEEP, scope), 0, false },
	{ PLAIN(PIN_SET, set), 0, false },
	{ PLAIN(UNPIN_SET, unset), 0, false },
	{ PLAIN(DELETE_KILLS, mode), 0, false },
	{ PLAIN(PROGRAM, program), 0, false },
	{ ON_FILE(LABEL, label) },
	{ PLAIN(PAUSE, pause), 0, false },
	{ PLAIN(RESUME, pause), 0, false },
};

static const size_t sizes[FILES] = { 0, 1000, DAEMON_GRANULE + 1, 3 * DAEMON_GRANULE };

struct session {
	struct gm_file *doors[FILES + 5]; /* the files come first; NULL is a directory */
	struct gpumem_ioc_member known[FILES + MAX_CALLS];
	size_t known_count;
};

static void translate(const struct session *session, struct gpumem_ioc_member *member)
{
	const struct gpumem_ioc_member *known;

	if (!member->handle || member->handle > session->known_count)
		return;
	known = &session->known[member->handle - 1];
	member->handle = known->handle;
	if (member->generation == 1)
		member->generation = known->generation;
}

/* Few random structs would get past the first checks. */
static void mend(const struct kind *kind, void *arg, uint8_t how)
{
	uint32_t *head = arg;

	if (how & 1)
		memset((char *)arg + kind->reserved_at, 0, kind->reserved_size);
	if (how & 2) {
		head[0] &= 0x7f;
		head[1] &= 1;
	}
}

/* Nobody would make room, so a long wait is interrupted, as by a signal. */
static bool interrupt(struct gm_op *op)
{
	if (op->wait_ms > 1)
		gm_op_cancel(daemon_fs()->core, op);
	return true;
}

static bool is_documented(int err)
{
	static const int errors[] = { 0,	 ENOTTY, EINVAL,  ENODEV,      ENOENT,
				      EACCES,	 ESTALE, ENOSPC,  EINTR,       EDQUOT,
				      EPERM,	 EBUSY,	 EBADF,	  EFBIG,       E2BIG,
				      EOVERFLOW, ESRCH,	 ENOTDIR, ENAMETOOLONG };

	for (size_t i = 0; i < COUNT(errors); i++)
		if (err == -errors[i])
			return true;
	return false;
}

static void check_temporary(struct session *session, const struct gpumem_ioc_alloc *made)
{
	struct gm_alloc *alloc = gm_alloc_find(daemon_fs()->core, made->handle);
	struct gm_alloc_stat stat;

	REQUIRE(alloc);
	gm_alloc_stat(alloc, &stat);
	gm_alloc_put(alloc);
	REQUIRE(stat.size == (unsigned __int128)made->count * made->size);
	REQUIRE(stat.size <= made->granted && made->granted <= DAEMON_LIMIT);
	REQUIRE(stat.device == made->device && stat.generation == made->generation);
	session->known[session->known_count++] =
		(struct gpumem_ioc_member){ made->handle, made->generation };
}

/* No descriptor may take its group past the limit that it has stated. */
static void check_limit(const struct gm_ioctl_call *call)
{
	const struct gm_program_record *program = &call->client->program;
	const struct gm_group group = { program->group, call->caller.uid, call->alloc->device };

	gm_tree_lock(&call->fs->tree);
	REQUIRE(!program->limit || gm_group_used(&call->fs->tree, &group) <= program->limit);
	gm_tree_unlock(&call->fs->tree);
}

static void check_success(struct session *session, const struct kind *kind,
			  const struct gm_ioctl_call *call)
{
	REQUIRE(!kind->for_admins || call->caller.uid == call->fs->uid);
	switch (kind->command) {
	case GPUMEM_IOC_INFO:
		REQUIRE(call->info->devices == DAEMON_DEVICES &&
			!strcmp(call->info->driver, "emu"));
		break;
	case GPUMEM_IOC_DEVICE:
		REQUIRE(call->device->used_bytes <= call->device->device_bytes);
		REQUIRE(call->device->device_bytes <= DAEMON_LIMIT);
		break;
	case GPUMEM_IOC_MAKE_ROOM:
		REQUIRE(call->room->bytes <= call->fs->devices[call->room->device].gpu->memory);
		REQUIRE(call->room->count <= session->known_count);
		break;
	case GPUMEM_IOC_STAT:
		REQUIRE(call->stat->resident_bytes <= call->stat->size);
		REQUIRE(!call->stat->pins || call->stat->state == GPUMEM_IOC_RESIDENT);
		break;
	case GPUMEM_IOC_ALLOC:
		check_temporary(session, call->alloc);
		check_limit(call);
		break;
	case GPUMEM_IOC_LABEL:
		REQUIRE(!memchr(call->label->reason, '\n', strlen(call->label->reason)));
		break;
	case GPUMEM_IOC_PAUSE:
		REQUIRE(!"only a process that has had a lease can be paused");
		break;
	default:
		break;
	}
}

/* What a stranger, or a call that is refused, must not change. */
static uint64_t rights_over(const struct session *session)
{
	uint64_t summary = 0;

	for (size_t i = 0; i < FILES; i++) {
		const struct gm_node *node = session->doors[i]->node;
		struct gm_alloc_stat stat = daemon_stat(node);

		summary = summary * 1000003 + stat.pins;
		summary = summary * 1000003 + stat.start;
		summary = summary * 4 + (uint64_t)stat.pin * 2 + node->share_readers;
	}
	return summary;
}

static void run(struct session *session, const struct gm_file *door, const struct kind *kind,
		void *arg)
{
	struct gm_ioctl_call call = {
		.op = &(struct gm_op){ .park = interrupt },
		.fs = daemon_fs(),
		.caller = { door ? door->uid : DAEMON_STRANGER, .thread = getpid() },
		.file = door,
		.client = door ? door->client : NULL,
		.arg = arg,
	};
	uint64_t before = rights_over(session);
	bool malformed = *(uint32_t *)arg > 0x7f;
	int err;

	for (size_t i = 0; i < kind->reserved_size; i++)
		malformed |= ((char *)arg)[kind->reserved_at + i];
	err = gm_ioctl(&call, kind->command);
	REQUIRE(is_documented(err));
	REQUIRE(!malformed || err == -EINVAL || err == -ENOTTY);
	if (malformed || err == -EACCES || err == -EPERM || call.caller.uid == DAEMON_STRANGER)
		REQUIRE(rights_over(session) == before);
	if (!err)
		check_success(session, kind, &call);
}

static void run_next(struct session *session, struct fuzz_input *input)
{
	const struct gm_file *door = session->doors[fuzz_byte(input) % COUNT(session->doors)];
	const struct kind *kind = &kinds[fuzz_byte(input) % COUNT(kinds)];
	size_t size = _IOC_SIZE(kind->command), given = fuzz_byte(input) * sizeof(uint64_t);
	uint8_t how = fuzz_byte(input);
	void *arg = calloc(1, size);

	fuzz_take(input, arg, given < size ? given : size);
	mend(kind, arg, how);
	if (kind->handle_at)
		translate(session, (void *)((char *)arg + kind->handle_at));
	for (size_t i = 0; kind->command == GPUMEM_IOC_PIN_SET && i < given / 16; i++)
		translate(session, &((struct gpumem_ioc_set *)arg)->members[i]);
	run(session, door, kind, arg);
	free(arg);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct fuzz_input input = { data, size };
	struct session session = { .known_count = FILES };
	struct gm_fs *fs = daemon_fs();

	for (size_t i = 0; i < FILES; i++) {
		struct gm_alloc_stat stat;

		session.doors[i] = daemon_file(i == 2, (char[]){ (char)('a' + i), '\0' }, sizes[i]);
		stat = daemon_stat(session.doors[i]->node);
		session.known[i] = (struct gpumem_ioc_member){ stat.handle, stat.generation };
	}
	session.doors[FILES] = daemon_open(fs->ctl, fs->uid, O_RDWR);
	session.doors[FILES + 1] = daemon_open(fs->ctl, DAEMON_OWNER, O_RDWR);
	session.doors[FILES + 2] = daemon_open(fs->ctl, DAEMON_STRANGER, O_RDWR);
	session.doors[FILES + 3] = daemon_open(session.doors[1]->node, DAEMON_STRANGER, O_RDONLY);

	for (int i = 0; input.size && i < MAX_CALLS; i++)
		run_next(&session, &input);
	for (size_t i = 0; i < FILES; i++)
		daemon_check_file(session.doors[i], sizes[i]);
	daemon_reset();
	REQUIRE(!fs->tree.groups);
	return 0;
}

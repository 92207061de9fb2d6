// SPDX-License-Identifier: Apache-2.0
/*
 * What libfuse's headers allow, but Linux seldom or never does. The case plays the kernel, on a
 * socket that the daemon takes for /dev/fuse.
 */
#include <linux/fuse.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/uio.h>

#include "tests/fs/mount.h"

/* Spelled out, since the kernel's headers may be older than these. */
#define INIT_EXT (1u << 30)
#define INIT2_DIRECT_IO_ALLOW_MMAP (1u << 4)
#define INIT2_OVER_IO_URING (1u << 9)
#define INIT_FLAGS 3 /* the word of the reply */
#define INIT_FLAGS2 8

static struct {
	int fd;
	pid_t daemon;
	const char *log;
	struct gm_emu_control *emu;
	uint64_t unique;
	union {
		uint32_t words[256];
		struct fuse_entry_out entry;
		struct fuse_statfs_out statfs;
		struct fuse_write_out write;
		struct {
			struct fuse_entry_out entry;
			struct fuse_open_out open;
		} created;
	} reply;
} kernel;

/* The daemon cannot send a reply of more than a few kilobytes. */
static void start_daemon(unsigned int threads)
{
	const char *daemon = th_format("%s/fs/gpumemfs", th_build_dir());
	const char *control = th_format("%s/control", th_scratch());
	int ends[2];

	if (th_on_gpu())
		th_skip("only for the emulator");
	kernel.log = th_format("%s/log", th_scratch());
	ASSERT_TRUE(kernel.emu = gm_emu_control_open(control));
	ASSERT_OK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends));
	ASSERT_OK(setsockopt(ends[1], SOL_SOCKET, SO_SNDBUF, &(int){ 4096 }, sizeof(int)));
	kernel.daemon = child_start();
	if (!kernel.daemon) {
		close(ends[0]);
		mount_excuse_libfuse();
		dup2(file_open(kernel.log, O_WRONLY | O_CREAT), STDERR_FILENO);
		setenv("GPUMEM_EMU_CONTROL", control, 1);
		execl(daemon, daemon, th_format("/dev/fd/%d", ends[1]), "-f", "-o",
		      th_format(
			      "driver=emu,emu_strict,size=2M,chardev=none,socket=%s/socket,threads=%u",
			      th_scratch(), threads),
		      NULL);
		_exit(127);
	}
	close(ends[1]);
	kernel.fd = ends[0];
}

static void stop_daemon(void)
{
	close(kernel.fd);
	EXPECT_EQ(0, child_result(kernel.daemon)) TH_LOG("%s", text_read(kernel.log));
	EXPECT_EQ(0, kernel.emu->violations);
}

static void tell(uint32_t opcode, uint64_t node, const void *head, size_t head_size,
		 const void *rest, size_t rest_size)
{
	struct fuse_in_header header = {
		.len = (uint32_t)(sizeof(header) + head_size + rest_size),
		.opcode = opcode,
		.unique = kernel.unique += 2,
		.nodeid = node,
		.uid = getuid(),
		.gid = getgid(),
		.pid = (uint32_t)getpid(),
	};
	const struct iovec parts[] = {
		{ &header, sizeof(header) },
		{ (void *)head, head_size },
		{ (void *)rest, rest_size },
	};

	ASSERT_EQ(header.len, writev(kernel.fd, parts, ARRAY_SIZE(parts)));
}

/* Return: 0 or a positive errno. The rest of the answer is in kernel.reply. */
static int ask(uint32_t opcode, uint64_t node, const void *head, size_t head_size, const void *rest,
	       size_t rest_size)
{
	struct fuse_out_header header;
	const struct iovec parts[] = {
		{ &header, sizeof(header) },
		{ &kernel.reply, sizeof(kernel.reply) },
	};

	tell(opcode, node, head, head_size, rest, rest_size);
	do /* Notifications have no number. */
		ASSERT_LT(0, readv(kernel.fd, parts, ARRAY_SIZE(parts)));
	while (!header.unique);
	ASSERT_EQ(kernel.unique, header.unique);
	return -header.error;
}

static int introduce(uint32_t flags2)
{
	const uint32_t words[16] = { 7, 42, KIB(128),
				     INIT_EXT | FUSE_DO_READDIRPLUS | FUSE_PARALLEL_DIROPS,
				     flags2 };

	/* ThreadSanitizer does not see that a socket orders one worker after another. */
	start_daemon(1);
	return ask(FUSE_INIT, 0, words, sizeof(words), NULL, 0);
}

static uint64_t look_up(uint64_t dir, const char *name)
{
	ASSERT_EQ(0, ask(FUSE_LOOKUP, dir, name, strlen(name) + 1, NULL, 0));
	return kernel.reply.entry.nodeid;
}

static uint64_t free_names(void)
{
	ASSERT_EQ(0, ask(FUSE_STATFS, FUSE_ROOT_ID, NULL, 0, NULL, 0));
	return kernel.reply.statfs.st.ffree;
}

struct file {
	uint64_t node, fh;
};

static struct file create(void)
{
	const struct fuse_create_in how = { .flags = O_RDWR, .mode = S_IFREG | 0600 };

	ASSERT_EQ(0, ask(FUSE_CREATE, look_up(FUSE_ROOT_ID, "dev0"), &how, sizeof(how), "a", 2));
	return (struct file){ kernel.reply.created.entry.nodeid, kernel.reply.created.open.fh };
}

static int write_at(struct file file, uint64_t offset, const char *text, uint32_t flags)
{
	const struct fuse_write_in how = {
		file.fh, offset, (uint32_t)strlen(text), flags, 0, 0, 0
	};

	return ask(FUSE_WRITE, file.node, &how, sizeof(how), text, how.size);
}

static const char *read_start(struct file file)
{
	const struct fuse_read_in how = {
		.fh = file.fh, .size = 4, .read_flags = FUSE_READ_LOCKOWNER, .lock_owner = 1
	};

	ASSERT_EQ(0, ask(FUSE_READ, file.node, &how, sizeof(how), NULL, 0));
	return th_format("%.4s", (const char *)kernel.reply.words);
}

TEST(shared_mappings_are_asked_for_only_if_offered)
{
	ASSERT_EQ(0, introduce(INIT2_DIRECT_IO_ALLOW_MMAP));
	EXPECT_EQ(INIT2_DIRECT_IO_ALLOW_MMAP, kernel.reply.words[INIT_FLAGS2]);
	create();
	EXPECT_TRUE(kernel.reply.created.open.open_flags & FOPEN_DIRECT_IO);
	stop_daemon();

	ASSERT_EQ(0, introduce(0));
	EXPECT_EQ(0, kernel.reply.words[INIT_FLAGS2]);
	create();
	EXPECT_FALSE(kernel.reply.created.open.open_flags & FOPEN_DIRECT_IO);
	stop_daemon();
}

TEST(lookups_in_one_directory_may_run_together)
{
	ASSERT_EQ(0, introduce(0));
	EXPECT_TRUE(kernel.reply.words[INIT_FLAGS] & FUSE_PARALLEL_DIROPS);
	stop_daemon();
}

/* A libfuse 3.18 that was built without io_uring says that it could not start it. */
TEST(the_environment_cannot_turn_io_uring_on)
{
	setenv("FUSE_URING_ENABLE", "1", 1);
	ASSERT_EQ(0, introduce(INIT2_OVER_IO_URING));
	EXPECT_EQ(0, kernel.reply.words[INIT_FLAGS2]);
	EXPECT_NULL(strstr(text_read(kernel.log), "io-uring"));
	stop_daemon();
}

TEST(an_unmount_while_the_workers_start_is_no_failure)
{
	start_daemon(64);
	stop_daemon();
}

TEST(statfs_needs_no_node)
{
	ASSERT_EQ(0, introduce(0));
	ASSERT_EQ(0, ask(FUSE_STATFS, 0, NULL, 0, NULL, 0));
	EXPECT_EQ(MIB(2), kernel.reply.statfs.st.blocks * kernel.reply.statfs.st.frsize);
	stop_daemon();
}

TEST(a_listing_that_is_not_delivered_counts_no_lookups)
{
	const struct fuse_mknod_in how = { .mode = S_IFIFO | 0600 };
	const struct fuse_read_in listing = { .size = KIB(32) };
	const struct fuse_forget_in once = { 1 };
	uint64_t dir, before, nodes[100];
	char name[4];

	ASSERT_EQ(0, introduce(0));
	dir = look_up(FUSE_ROOT_ID, "dev0");
	before = free_names();
	for (size_t i = 0; i < ARRAY_SIZE(nodes); i++) {
		snprintf(name, sizeof(name), "%03zu", i);
		ASSERT_EQ(0, ask(FUSE_MKNOD, dir, &how, sizeof(how), name, sizeof(name)));
		nodes[i] = kernel.reply.entry.nodeid;
	}
	tell(FUSE_READDIRPLUS, dir, &listing, sizeof(listing), NULL, 0);
	ASSERT_TRUE(EVENTUALLY(strstr(text_read(kernel.log), "Message too long")));
	for (size_t i = 0; i < ARRAY_SIZE(nodes); i++) {
		snprintf(name, sizeof(name), "%03zu", i);
		ASSERT_EQ(0, ask(FUSE_UNLINK, dir, name, sizeof(name), NULL, 0));
		tell(FUSE_FORGET, nodes[i], &once, sizeof(once), NULL, 0);
	}
	EXPECT_TRUE(EVENTUALLY(free_names() == before));
	stop_daemon();
}

/* The kernel marks the pages clean whatever the answer, and the handle may be anyone's. */
TEST(a_write_back_is_not_refused_for_an_earlier_failure)
{
	struct fuse_fsync_in sync = { 0 };
	struct file file;

	ASSERT_EQ(0, introduce(0));
	file = create();
	gm_emu_fail(kernel.emu, GM_EMU_COPY, 1, CUDA_ERROR_OPERATING_SYSTEM);
	ASSERT_EQ(0, write_at(file, 0, "abcd", 0));
	EXPECT_STREQ("abcd", read_start(file));
	ASSERT_EQ(1, kernel.emu->injected);

	EXPECT_EQ(0, write_at(file, 0, "ef", FUSE_WRITE_CACHE));
	EXPECT_STREQ("efcd", read_start(file));
	sync.fh = file.fh;
	EXPECT_EQ(EIO, ask(FUSE_FSYNC, file.node, &sync, sizeof(sync), NULL, 0));
	stop_daemon();
}

/* The kernel does not look at its count. */
TEST(a_write_back_is_whole_or_an_error)
{
	struct file file;

	ASSERT_EQ(0, introduce(0));
	file = create();
	ASSERT_EQ(0, write_at(file, MIB(2) - 1, "ab", 0));
	EXPECT_EQ(1, kernel.reply.write.size);
	EXPECT_EQ(EIO, write_at(file, MIB(2) - 1, "ab", FUSE_WRITE_CACHE));
	stop_daemon();
}

TEST_HARNESS_MAIN

// SPDX-License-Identifier: Apache-2.0
/*
 * Every release takes over from every earlier one. tests/fs/journals/ has what each version of the
 * journal's writer left behind, and this restores a daemon from it, with no mount. Those files are
 * never changed. GPUMEM_TEST_NEW_SAMPLE=FILE has this build write one more.
 *
 * A sample is a list of entries: the journal, and then the contents of each kept descriptor.
 */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include "core/mem/records.h"
#include "core/restart.h"
#include "fs/daemon/records.h"
#include "fs/daemon/restore.h"
#include "fs/daemon/settings.h"
#include "fs/ioctl/ioctl.h"
#include "fs/supervise/keeper.h"
#include "fs/tree/dir.h"
#include "fs/tree/file.h"
#include "fs/tree/label.h"
#include "fs/tree/priority.h"
#include "fs/tree/xattr.h"
#include "tests/harness.h"

#define GRANULE 65536
#define OWNER 4000000001u
#define GROUP 0x1122334455667788u
#define ADDRESS 0x7f0012300000u
#define OP (&(struct gm_op){ 0 })
#define WRAP(name) __asm__("__wrap_" #name)

/* A field that moves would be misread, also in the records that no sample can have. */
#define LAST_AT(type, field, offset) _Static_assert(offsetof(struct type, field) == (offset), #type)
LAST_AT(gm_record_reserve, until, 32);
LAST_AT(gm_record_slide, done, 20);
LAST_AT(gm_dir_record, moved, 6);
LAST_AT(gm_derived_record, count, 20);
LAST_AT(gm_sys_record, flags, 60);
LAST_AT(gm_sys_text_record, file, 8);
LAST_AT(gm_client_record, keep, 12);
LAST_AT(gm_set_record, pid, 16);
LAST_AT(gm_ticket_record, writable, 36);
LAST_AT(gm_snapshot_record, payer, 16);
LAST_AT(gm_reply_record, flags, 12);
LAST_AT(gm_connection_record, flags, 16);
LAST_AT(gm_attachment_record, usage, 44);
LAST_AT(gm_request_record, flags, 28);
LAST_AT(gm_ending_record, payer, 44);
LAST_AT(gm_program_record, swappable, 28);
LAST_AT(gm_label, reason, 80);

/* The first @stored of its @size bytes follow, and the rest are zeros. The journal's key is 0. */
struct entry {
	uint64_t key, on_gpu, size, stored;
};

static const struct {
	const char *name;
	uint64_t size;
	bool swapped, pinned;
} files[] = {
	{ "empty", 0, false, false },
	{ "small", 300, false, false },
	{ "neighbour", 700, false, false },
	{ "large", 2 * GRANULE + 5, false, false },
	{ "swapped", 500, true, false },
	{ "swapped large", GRANULE + 1, true, false },
	{ "pinned, with a clean copy", 400, true, true },
};

#define FILES (sizeof(files) / sizeof(files[0]))

static struct gm_kept kept[32];
static size_t kept_count;
static struct gm_fs fs;
static int journal_fd;

int keep(struct gm_keeper *keeper, enum gm_kept_kind kind, uint64_t key, int fd)
	WRAP(gm_keeper_keep);
int take_next(struct gm_keeper *keeper, enum gm_kept_kind kind, uint64_t *key)
	WRAP(gm_keeper_take_next);

int keep(struct gm_keeper *keeper __attribute__((unused)), enum gm_kept_kind kind, uint64_t key,
	 int fd)
{
	size_t at = 0;

	ASSERT_EQ(GM_KEPT_CORE, kind);
	while (at < kept_count && kept[at].key != key)
		at++;
	kept_count += at == kept_count;
	kept[at] = (struct gm_kept){ key, dup(fd) };
	return 0;
}

int take_next(struct gm_keeper *keeper __attribute__((unused)), enum gm_kept_kind kind,
	      uint64_t *key)
{
	if (kind != GM_KEPT_CORE || !kept_count)
		return -ENOENT;
	*key = kept[--kept_count].key;
	return kept[kept_count].fd;
}

static void use_emulator(void)
{
	setenv("GPUMEM_EMU_GRANULARITY", "65536", true);
	setenv("GPUMEM_EMU_STRICT", "0", true);
}

static int start(void)
{
	static const char *const argv[] = {
		"gpumemfs", "/not-mounted", "-odriver=emu,emu_memory=4M,size=1M,headroom=0,swap=2M"
	};
	struct gm_supervision supervision = { .planned = true };
	static struct gm_options options;
	int err;

	ASSERT_EQ(0, gm_options_parse(&options, 3, argv));
	ASSERT_EQ(0, gm_journal_open(journal_fd, &supervision.journal, &(const char *){ NULL }));
	err = gm_fs_start(&fs, &options, options.mountpoint, &supervision);
	if (err)
		return err;
	gm_journal_start(supervision.journal);
	gm_core_resume(fs.core);
	return gm_fs_answer_saved(&fs, -1, -1);
}

static struct gm_node *create(struct gm_node *dir, const char *name, struct gm_node_spec spec)
{
	struct gm_node *node;

	spec.uid = OWNER;
	spec.gid = OWNER + 1;
	ASSERT_EQ(0, gm_node_create(OP, &fs.tree, dir, name, &spec, &node));
	return node;
}

/* Each file begins with its name. The small ones stay open. */
static void populate(void)
{
	struct gm_node *dir =
		create(fs.devices[0].dir, "dir", (struct gm_node_spec){ .mode = S_IFDIR | 0750 });
	struct gm_node *node = NULL;
	struct gm_file *file;

	create(dir, "link", (struct gm_node_spec){ .mode = S_IFLNK | 0777, .target = "small" });
	for (size_t i = 0; i < FILES; i++) {
		size_t size = files[i].size ? strlen(files[i].name) : 0;

		node = create(dir, files[i].name, (struct gm_node_spec){ .mode = S_IFREG | 0640 });
		ASSERT_EQ(0, gm_fs_open(&fs, node, &(struct gm_caller){ .uid = OWNER }, O_RDWR,
					&file));
		ASSERT_EQ(0, gm_file_truncate(OP, &fs, node, files[i].size));
		ASSERT_EQ(size, gm_file_write(OP, &fs, file, 0, files[i].name, size, NULL));
		ASSERT_EQ(0, files[i].swapped ? gm_alloc_evict(OP, node->alloc) : 0);
		ASSERT_EQ(0, files[i].pinned ? gm_alloc_pin(OP, node->alloc) : 0);
		gm_tree_lock(&fs.tree);
		gm_file_save(&fs, file);
		gm_tree_unlock(&fs.tree);
		if (files[i].size > GRANULE)
			gm_fs_close(&fs, file);
	}
	gm_tree_lock(&fs.tree);
	ASSERT_EQ(0, gm_xattr_set(&fs.tree, node, "user.colour", "green", 5, 0, OWNER));
	ASSERT_EQ(0, gm_dir_link(&fs.tree, fs.devices[0].dir, "second name", node, OWNER));
	gm_node_set_time(&fs.tree, node, GM_MTIME, (struct timespec){ 1234567890, 42 });
	gm_tree_unlock(&fs.tree);
	ASSERT_EQ(0, gm_settings_change(OP, &fs, "wait=7"));
	ASSERT_EQ(0, gm_device_set_user_limit(fs.devices[0].core, OWNER, GM_USER_HOLD, 123456));
	gm_device_set_limit(OP, fs.devices[0].core, 12 * GRANULE);
}

static struct gm_node *find(struct gm_node *dir, const char *name)
{
	struct gm_entry *entry;

	gm_tree_lock(&fs.tree);
	ASSERT_EQ(0, gm_dir_find(dir, name, &entry)) TH_LOG("%s", name);
	gm_tree_unlock(&fs.tree);
	return entry->node;
}

static int control(struct gm_file *file, unsigned int command, void *argument)
{
	struct gm_ioctl_call call = { .op = OP,
				      .fs = &fs,
				      .file = file,
				      .client = file->client,
				      .size = _IOC_SIZE(command),
				      .arg = argument };

	return gm_ioctl(&call, command);
}

/* A program under `gpumem run`, which has half of its limit in one file. */
static void add_program(void)
{
	struct gpumem_ioc_program program = {
		.flags = GPUMEM_IOC_SWAPPABLE, .priority = -3, .group = GROUP, .limit = 2 * GRANULE
	};
	struct gpumem_ioc_label label = {
		.address = ADDRESS, .sequence = 9, .allocator = "cuMemAlloc", .reason = "shared"
	};
	struct gpumem_ioc_alloc alloc = { .count = 1, .size = 100 };
	struct gm_file *file;

	ASSERT_EQ(0, gm_fs_open(&fs, find(find(fs.tree.root, "sys"), "ctl"),
				&(struct gm_caller){ 0 }, O_RDWR, &file));
	gm_tree_lock(&fs.tree);
	gm_file_save(&fs, file);
	gm_tree_unlock(&fs.tree);
	ASSERT_EQ(0, control(file, GPUMEM_IOC_PROGRAM, &program));
	ASSERT_EQ(0, control(file, GPUMEM_IOC_ALLOC, &alloc));
	label.handle = alloc.handle;
	ASSERT_EQ(0, control(file, GPUMEM_IOC_LABEL, &label));
}

static void write_entry(FILE *out, uint64_t key, int fd, uint64_t used)
{
	struct entry entry = { key, key && fcntl(fd, F_GET_SEALS) & F_SEAL_GROW,
			       (uint64_t)lseek(fd, 0, SEEK_END), 0 };
	char *bytes;

	entry.stored = used ?: entry.size;
	bytes = mmap(NULL, entry.stored, PROT_READ, MAP_SHARED, fd, 0);
	ASSERT_NE(MAP_FAILED, bytes);
	while (entry.stored && !bytes[entry.stored - 1])
		entry.stored--;
	if (entry.on_gpu)
		entry.size -= entry.size % GRANULE;
	ASSERT_EQ(1, fwrite(&entry, sizeof(entry), 1, out));
	ASSERT_EQ(entry.stored, fwrite(bytes, 1, entry.stored, out));
}

static void write_sample(const char *path)
{
	FILE *out = fopen(path, "wxe");

	ASSERT_NE(NULL, out);
	use_emulator();
	journal_fd = gm_journal_create(4 << 20);
	ASSERT_EQ(0, start());
	populate();
	add_program();
	ASSERT_EQ(0, gm_core_pause(OP, fs.core));
	write_entry(out, 0, journal_fd, gm_journal_bytes(fs.supervision.journal));
	for (size_t i = 0; i < kept_count; i++)
		write_entry(out, kept[i].key, kept[i].fd, 0);
	ASSERT_EQ(0, fclose(out));
}

/* The emulator's memory is a file, which can be written through its exported descriptor. */
static int make_descriptor(struct gm_gpu *gpu, const struct entry *entry)
{
	struct gm_memory memory;
	int fd;

	if (entry->on_gpu) {
		ASSERT_EQ(0, gm_cuda_backend.create(gpu, entry->size, &memory));
		ASSERT_EQ(0, gm_cuda_backend.export(gpu, &memory, &fd));
	} else {
		fd = memfd_create("sample", MFD_CLOEXEC);
		ASSERT_EQ(0, ftruncate(fd, (off_t)entry->size));
	}
	return fd;
}

static void read_sample(const char *path)
{
	FILE *in = fopen(path, "re");
	static char bytes[1 << 20];
	struct gm_cuda *cuda;
	struct entry entry;

	ASSERT_NE(NULL, in);
	use_emulator();
	ASSERT_EQ(0, gm_cuda_load(&(struct gm_cuda_config){ .driver = "emu" }, &cuda, bytes,
				  sizeof(bytes)));
	ASSERT_EQ(0, gm_cuda_backend.open(gm_cuda_gpu(cuda, 0)));
	while (fread(&entry, sizeof(entry), 1, in)) {
		int fd = make_descriptor(gm_cuda_gpu(cuda, 0), &entry);

		ASSERT_GE(sizeof(bytes), entry.stored);
		ASSERT_EQ(entry.stored, fread(bytes, 1, entry.stored, in));
		ASSERT_EQ(entry.stored, pwrite(fd, bytes, entry.stored, 0));
		if (entry.key)
			kept[kept_count++] = (struct gm_kept){ entry.key, fd };
		else
			journal_fd = fd;
	}
	fclose(in);
}

static void check_file(struct gm_node *node, size_t i)
{
	static char expected[3 * GRANULE];
	struct gm_alloc_stat stat;
	struct gm_view view;

	gm_alloc_stat(node->alloc, &stat);
	EXPECT_EQ(files[i].swapped && !files[i].pinned ? GM_SWAPPED : GM_RESIDENT, stat.state);
	EXPECT_EQ(files[i].pinned, stat.pin);
	EXPECT_EQ(OWNER, stat.uid);
	strncpy(expected, files[i].name, sizeof(expected) - 1);
	ASSERT_EQ(files[i].size, gm_alloc_read(OP, node->alloc, NULL, 0, GM_IO_MAX, &view));
	if (files[i].size)
		EXPECT_MEMEQ(expected, view.iov[0].iov_base, files[i].size);
	gm_view_release(&view);
	/* Its records can be written again, in the slots that the earlier release gave them. */
	EXPECT_EQ(0, gm_file_truncate(OP, &fs, node, files[i].size + 10));
}

static void check_program(void)
{
	struct gpumem_ioc_alloc alloc = { .count = 1, .size = 100 };
	struct gm_label label;
	struct gm_node *node;
	struct gm_file *file;

	LIST_FOREACH(file, &fs.files, link)
		if (file->client)
			break;
	ASSERT_NE(NULL, file);
	EXPECT_TRUE(file->client->program.swappable && file->client->program.priority == -3);
	gm_tree_lock(&fs.tree);
	node = gm_dir_seek(file->client->roots[0], UINT64_MAX)->node;
	EXPECT_TRUE(gm_label_get(node, &label));
	EXPECT_EQ(-3, gm_node_priority(node));
	gm_tree_unlock(&fs.tree);
	EXPECT_TRUE(label.group.id == GROUP && label.charged == GRANULE && label.swappable);
	EXPECT_TRUE(label.address == ADDRESS && label.sequence == 9);
	EXPECT_STREQ("cuMemAlloc", label.allocator);
	EXPECT_STREQ("shared", label.reason);
	EXPECT_EQ(0, control(file, GPUMEM_IOC_ALLOC, &alloc));
	alloc = (struct gpumem_ioc_alloc){ .count = 1, .size = 100 };
	EXPECT_EQ(-EDQUOT, control(file, GPUMEM_IOC_ALLOC, &alloc));
}

static void check_sample(const char *path)
{
	struct gm_node *dir, *node;
	struct gm_user_stats user;
	struct gm_stats stats;
	struct gm_file *file;
	const char *value;
	size_t open = 0;
	struct stat st;

	read_sample(path);
	ASSERT_EQ(0, start());
	dir = find(fs.devices[0].dir, "dir");
	node = find(fs.devices[0].dir, "second name");
	EXPECT_EQ(node, find(dir, files[FILES - 1].name));
	EXPECT_STREQ("small", find(dir, "link")->symlink->target);
	gm_tree_lock(&fs.tree);
	gm_node_stat(node, &st);
	ASSERT_EQ(5, gm_xattr_get(node, "user.colour", &value));
	EXPECT_MEMEQ("green", value, 5);
	LIST_FOREACH(file, &fs.files, link)
		open += file->uid == OWNER && file->flags == O_RDWR;
	gm_tree_unlock(&fs.tree);
	EXPECT_EQ(5, open);
	EXPECT_TRUE(st.st_mode == (S_IFREG | 0640) && st.st_nlink == 2);
	EXPECT_TRUE(st.st_uid == OWNER && st.st_gid == OWNER + 1);
	EXPECT_TRUE(st.st_mtim.tv_sec == 1234567890 && st.st_mtim.tv_nsec == 42);
	for (size_t i = 0; i < FILES; i++)
		check_file(find(dir, files[i].name), i);
	check_program();
	EXPECT_EQ(7000, gm_settings_get(&fs).wait_ms);
	gm_device_user(fs.devices[0].core, OWNER, &user);
	EXPECT_EQ(123456, user.limits[GM_USER_HOLD]);
	gm_device_stats(fs.devices[0].core, &stats);
	EXPECT_EQ(12 * GRANULE, stats.limit_bytes);
	EXPECT_NULL(gm_core_audit(fs.core));
}

/* Each daemon gets a process, which ends as a killed one would. */
static void in_child(void (*act)(const char *path), const char *path)
{
	pid_t child = fork();
	int status;

	ASSERT_LE(0, child);
	if (!child) {
		act(path);
		_exit(0);
	}
	ASSERT_EQ(child, waitpid(child, &status, 0));
	EXPECT_EQ(0, status) TH_LOG("%s", path);
}

static const char *sample_path(const char *version)
{
	return th_format("%s/tests/fs/journals/version-%s", getenv("GPUMEM_TEST_SRCDIR"), version);
}

TEST(takes_over_from_every_release)
{
	for (int version = 1; version <= GM_JOURNAL_VERSION; version++)
		in_child(check_sample, sample_path(th_format("%d", version)));
}

TEST(takes_over_from_itself)
{
	const char *path = getenv("GPUMEM_TEST_NEW_SAMPLE") ?: th_format("%s/sample", th_scratch());

	in_child(write_sample, path);
	in_child(check_sample, path);
}

static uint64_t seed;

/* Change a word of one of the file system's records. The core's have a fuzz target. */
static void start_damaged(const char *path)
{
	static uint32_t words[GM_RECORD_MAX / 4];
	struct gm_journal *journal;
	struct gm_record record;
	unsigned int type;
	uint32_t *word;

	read_sample(path);
	ASSERT_EQ(0, gm_journal_open(journal_fd, &journal, &(const char *){ NULL }));
	do
		type = GM_RECORDS_TREE + th_random(&seed) % (GM_RECORD_TYPES - GM_RECORDS_TREE);
	while (!gm_journal_count(journal, type));
	record = gm_journal_read(journal, type, th_random(&seed) % gm_journal_count(journal, type),
				 NULL, 0);
	memcpy(words, record.data, record.size);
	word = &words[th_random(&seed) % (record.size < 128 ? (record.size + 3) / 4 : 32)];
	*word = th_random(&seed) % 2 ? *word ^ 1u << th_random(&seed) % 32 :
				       (uint32_t)th_random(&seed) % 40;
	gm_journal_start(journal);
	gm_journal_set(journal, record.slot, type, words, record.size);
	gm_journal_close(journal);
	ASSERT_NE(NULL, freopen(th_format("%s/log", th_scratch()), "w", stderr));
	if (!start())
		EXPECT_NULL(gm_core_audit(fs.core));
}

TEST_TIMEOUT(a_wrong_record_is_refused_or_harmless, 120)
{
	const char *rounds = getenv("GPUMEM_TEST_CRASHES");

	for (seed = 1; seed <= (rounds ? strtoul(rounds, NULL, 0) : 100); seed++)
		in_child(start_damaged, sample_path("1"));
}

TEST_HARNESS_MAIN

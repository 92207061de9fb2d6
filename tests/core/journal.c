// SPDX-License-Identifier: Apache-2.0
/* The journal alone. */
#include <errno.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/journal.h"
#include "tests/harness.h"

#define TYPE GM_RECORDS_TREE
#define FIRST_SLOT 4096 /* these offsets are docs/journal.md's */
#define VERSION_AT 16
#define UNDO_SIZE_AT 40

FIXTURE(journal)
{
	int fd;
	struct gm_journal *journal;
};

static void reopen(FIXTURE_DATA(journal) * self)
{
	const char *why = "";

	gm_journal_close(self->journal);
	ASSERT_EQ(0, gm_journal_open(self->fd, &self->journal, &why)) TH_LOG("%s", why);
}

static gm_slot add(struct gm_journal *journal, uint64_t value)
{
	gm_slot slot;

	ASSERT_EQ(0, gm_journal_reserve(journal, sizeof(value), &slot));
	gm_journal_set(journal, slot, TYPE, &value, sizeof(value));
	return slot;
}

static uint64_t value_at(const struct gm_journal *journal, size_t index)
{
	uint64_t value;

	gm_journal_read(journal, TYPE, index, &value, sizeof(value));
	return value;
}

FIXTURE_SETUP(journal)
{
	self->fd = gm_journal_create(8 << 20);
	reopen(self);
	gm_journal_start(self->journal);
}

FIXTURE_TEARDOWN(journal)
{
	gm_journal_close(self->journal);
	close(self->fd);
}

TEST_F(journal, reads_a_shorter_or_longer_record_than_it_expects)
{
	gm_slot slot = add(self->journal, UINT64_MAX), empty;
	uint64_t longer[2] = { 1, 1 };
	uint32_t shorter[2] = { 1, 1 };

	ASSERT_EQ(0, gm_journal_reserve(self->journal, 8, &empty));
	reopen(self);
	EXPECT_EQ(1, gm_journal_count(self->journal, TYPE));
	EXPECT_EQ(0, gm_journal_find(self->journal, TYPE, slot));
	EXPECT_EQ(-1, gm_journal_find(self->journal, TYPE, empty));
	EXPECT_EQ(-1, gm_journal_find(self->journal, TYPE + 1, slot));
	EXPECT_EQ(8, gm_journal_read(self->journal, TYPE, 0, longer, sizeof(longer)).size);
	EXPECT_TRUE(longer[0] == UINT64_MAX && !longer[1]);
	EXPECT_EQ(slot, gm_journal_read(self->journal, TYPE, 0, shorter, 4).slot);
	EXPECT_TRUE(shorter[0] == UINT32_MAX && shorter[1] == 1);
	gm_journal_start(self->journal);
	EXPECT_EQ(empty, add(self->journal, 0));
}

TEST_F(journal, is_bounded_and_reuses_its_slots)
{
	uint64_t bytes;
	gm_slot slot, last = 0;
	struct stat status;

	gm_journal_unset(self->journal, add(self->journal, 0));
	bytes = gm_journal_bytes(self->journal);
	for (int i = 0; i < 1000; i++)
		gm_journal_unset(self->journal, add(self->journal, 0));
	EXPECT_EQ(bytes, gm_journal_bytes(self->journal));
	EXPECT_EQ(-E2BIG, gm_journal_reserve(self->journal, GM_RECORD_MAX + 1, &slot));
	while (!gm_journal_reserve(self->journal, GM_RECORD_MAX, &slot))
		last = slot;
	while (!gm_journal_reserve(self->journal, 1000, &slot))
		;
	EXPECT_EQ(-ENOSPC, gm_journal_reserve(self->journal, 1000, &slot));
	EXPECT_GE((8 << 20) + 65536, gm_journal_bytes(self->journal));
	gm_journal_unset(self->journal, last);
	EXPECT_EQ(0, gm_journal_reserve(self->journal, 1000, &slot));
	EXPECT_EQ(last, slot);
	ASSERT_EQ(0, fstat(self->fd, &status));
	EXPECT_EQ(0600, status.st_mode & 0777);
	EXPECT_EQ(-EINVAL, gm_journal_create(UINT64_MAX));
}

TEST_F(journal, a_large_transaction_gives_its_log_back)
{
	static char data[GM_RECORD_MAX];
	gm_slot slots[7];
	struct stat status;

	for (int round = 0; round < 2; round++) {
		gm_journal_begin(self->journal);
		for (int i = 0; i < 7; i++) {
			slots[i] = round ? slots[i] : 0;
			ASSERT_EQ(0, gm_journal_fit(self->journal, sizeof(data), &slots[i]));
			gm_journal_put(self->journal, slots[i], TYPE, data, 8, data,
				       sizeof(data) - 8);
		}
		gm_journal_commit(self->journal);
	}
	ASSERT_EQ(0, fstat(self->fd, &status));
	EXPECT_GT(12 << 20, status.st_blocks * 512);
}

TEST_F(journal, a_reader_leaves_a_stopped_writers_transaction_alone)
{
	gm_slot slot = add(self->journal, 1);
	struct gm_journal *reader;

	gm_journal_begin(self->journal);
	gm_journal_put(self->journal, slot, TYPE, &(uint64_t){ 2 }, 8, NULL, 0);
	ASSERT_EQ(0, gm_journal_open(self->fd, &reader, &(const char *){ NULL }));
	EXPECT_EQ(1, value_at(reader, 0));
	gm_journal_close(reader);
	gm_journal_commit(self->journal);
	reopen(self);
	EXPECT_EQ(2, value_at(self->journal, 0));
}

#define RECORDS 40

/* Give all the records the next number, over and over. Their sizes change, and so their slots. */
static _Noreturn void count_on(struct gm_journal *journal, int ready)
{
	uint64_t value = value_at(journal, 0), words[100];
	gm_slot slots[RECORDS];

	for (size_t i = 0; i < RECORDS; i++)
		slots[i] = gm_journal_read(journal, TYPE, i, NULL, 0).slot;
	gm_journal_start(journal);
	for (;; ready = -1) {
		words[0] = ++value;
		gm_journal_begin(journal);
		for (size_t i = 0; i < RECORDS; i++) {
			size_t size = 8 * (1 + (value * 7 + i) % 100);

			memset(words + 1, (int)value, size - 8);
			if ((value + i) % 3 == 0) {
				gm_journal_drop(journal, slots[i]);
				slots[i] = 0;
			}
			ASSERT_EQ(0, gm_journal_fit(journal, size, &slots[i]));
			gm_journal_put(journal, slots[i], TYPE, words, size, NULL, 0);
		}
		gm_journal_commit(journal);
		if (ready >= 0)
			close(ready);
	}
}

TEST_F(journal, a_kill_at_any_instruction_leaves_whole_transactions)
{
	uint64_t seed = 1, last = 0;

	for (int i = 0; i < RECORDS; i++)
		add(self->journal, 0);
	reopen(self);
	for (int round = 0; round < 100; round++) {
		int ready[2], status;
		pid_t child;

		ASSERT_EQ(0, pipe(ready));
		child = fork();
		ASSERT_LE(0, child);
		if (!child)
			count_on(self->journal, ready[1]);
		close(ready[1]);
		ASSERT_EQ(0, read(ready[0], &status, 1));
		close(ready[0]);
		usleep((useconds_t)(th_random(&seed) % 300));
		kill(child, SIGKILL);
		ASSERT_EQ(child, waitpid(child, &status, 0));
		ASSERT_EQ(SIGKILL, WTERMSIG(status));

		reopen(self);
		ASSERT_EQ(RECORDS, gm_journal_count(self->journal, TYPE));
		ASSERT_LT(last, value_at(self->journal, 0));
		last = value_at(self->journal, 0);
		for (size_t i = 0; i < RECORDS; i++)
			ASSERT_EQ(last, value_at(self->journal, i));
	}
}

static void expect_refused(int fd, off_t at, char change, int err, const char *text)
{
	struct gm_journal *journal;
	const char *why = "";
	char byte;

	ASSERT_EQ(1, pread(fd, &byte, 1, at));
	ASSERT_EQ(1, pwrite(fd, &(char){ (char)(byte ^ change) }, 1, at));
	EXPECT_EQ(err, gm_journal_open(fd, &journal, &why)) TH_LOG("byte %jd", (intmax_t)at);
	EXPECT_SUBSTR(text, why);
	ASSERT_EQ(1, pwrite(fd, &byte, 1, at));
}

TEST_F(journal, says_what_is_wrong_with_it)
{
	add(self->journal, 5);
	expect_refused(self->fd, 0, 1, -EUCLEAN, "not a journal");
	expect_refused(self->fd, VERSION_AT, 64, -EPROTONOSUPPORT, "a later release");
	expect_refused(self->fd, UNDO_SIZE_AT, 1, -EUCLEAN, "header");
	expect_refused(self->fd, UNDO_SIZE_AT, 16, -EUCLEAN, "undo log");
	expect_refused(self->fd, FIRST_SLOT, 1, -EUCLEAN, "a slot");
	for (off_t at = FIRST_SLOT; at < FIRST_SLOT + 24; at++)
		for (int bit = 0; bit < 8; bit++)
			expect_refused(self->fd, at, (char)(1 << bit), -EUCLEAN, "");
	reopen(self);
}

TEST_HARNESS_MAIN

/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The journal: a daemon's lasting state, in shared memory that outlives it.
 *
 * It holds the present state and no history. Each object has a slot, which it reserves when it is
 * made, and overwrites with its record whenever it changes. So only reserving can fail, and nothing
 * needs trimming. The writes between gm_journal_begin() and gm_journal_commit() take effect all or
 * not at all, wherever the process is killed. docs/journal.md gives the format.
 *
 * A record is a struct of fixed-width fields with no implicit padding. A later release may add
 * fields at its end, for which zero must mean what the earlier release did.
 *
 * Without supervision the journal is NULL, and the functions that write it do nothing.
 */
#ifndef GM_COMMON_JOURNAL_H
#define GM_COMMON_JOURNAL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

#define GM_JOURNAL_VERSION 1 /* raise it when an earlier release would misread what is written */
#define GM_JOURNAL_LIMIT                                                        \
	((uint64_t)4 << 30) /* of a daemon's slots; only used pages take memory \
			     */
#define GM_RECORD_MAX ((1u << 20) - 16)

/* Record types. Their numbers never change. */
#define GM_RECORDS_CORE 1 /* up to 15: core/mem/records.h */
#define GM_RECORDS_TREE 16 /* up to 63: fs/daemon/records.h */
#define GM_RECORD_TYPES 64

struct gm_journal;

typedef uint32_t gm_slot; /* never 0. It lasts, so one record may name another by it. */

/** gm_journal_create() - a close-on-exec memfd with an empty journal, or a negative errno. */
int gm_journal_create(uint64_t limit);

/**
 * gm_journal_open() - map a journal, undo what was not committed, and check every record. No other
 * process that writes it may be running. @fd stays the caller's.
 *
 * It can then be read. Until gm_journal_start() it is not written, so a daemon that was only paused
 * can go on with it if its successor gives up.
 *
 * Return: 0; or -ENOMEM, -EPROTONOSUPPORT for a later version, or -EUCLEAN, and *@why is set.
 */
int gm_journal_open(int fd, struct gm_journal **journal, const char **why);

/** gm_journal_start() - end the reading, and allow writing. A second call does nothing. */
void gm_journal_start(struct gm_journal *journal);
void gm_journal_close(struct gm_journal *journal);

/** gm_journal_bytes() - the memory that its slots take, free ones included. */
uint64_t gm_journal_bytes(struct gm_journal *journal);

/** gm_journal_holds() - whether a slot that nobody is writing has just this record. 0 has none. */
bool gm_journal_holds(const struct gm_journal *journal, gm_slot slot, unsigned int type,
		      const void *data, size_t size);

/* Reading, by one thread, before gm_journal_start() */

/** gm_journal_count() - how many records of @type there are. They have indexes from 0. */
size_t gm_journal_count(const struct gm_journal *journal, unsigned int type);

/** gm_journal_find() - the index of the record in @slot, or -1 unless there is one of @type. */
ssize_t gm_journal_find(const struct gm_journal *journal, unsigned int type, gm_slot slot);

/** struct gm_record - @data is aligned to 8 bytes, and lasts until the slot is written. */
struct gm_record {
	gm_slot slot;
	size_t size;
	const void *data;
};

/**
 * gm_journal_read() - one record. Its first @size bytes are copied to @copy, with zeros for any
 * that it lacks. Its checksum was right, but check its fields before you rely on them.
 */
struct gm_record gm_journal_read(const struct gm_journal *journal, unsigned int type, size_t index,
				 void *copy, size_t size);

/* Writing, by any thread. The journal's lock is the last in common/lock.h. */

/**
 * gm_journal_reserve() - get an empty slot for records of up to @size bytes, outside a transaction.
 * A slot that is still empty at a restart is free again. Without a journal *@slot is 0.
 *
 * Return: 0, -ENOSPC if the journal is full, or -E2BIG past GM_RECORD_MAX.
 */
int gm_journal_reserve(struct gm_journal *journal, size_t size, gm_slot *slot);

/**
 * gm_journal_begin() - take the lock and begin a transaction. It may write any number of slots, if
 * it writes few of them more than once.
 */
void gm_journal_begin(struct gm_journal *journal);

/**
 * gm_journal_fit() - gm_journal_reserve() inside a transaction, for a record whose size varies. If
 * *@slot is 0 or too small it is dropped and replaced, so put the record next. An error leaves it.
 */
int gm_journal_fit(struct gm_journal *journal, size_t size, gm_slot *slot);

/** gm_journal_put() - replace the record in @slot with @data followed by @tail, such as a name. */
void gm_journal_put(struct gm_journal *journal, gm_slot slot, unsigned int type, const void *data,
		    size_t size, const void *tail, size_t tail_size);

/** gm_journal_drop() - remove the record in @slot, if any, and free the slot. 0 is ignored. */
void gm_journal_drop(struct gm_journal *journal, gm_slot slot);
void gm_journal_commit(struct gm_journal *journal);

/** gm_journal_set() - a transaction of one gm_journal_put(). */
static inline void gm_journal_set(struct gm_journal *journal, gm_slot slot, unsigned int type,
				  const void *data, size_t size)
{
	gm_journal_begin(journal);
	gm_journal_put(journal, slot, type, data, size, NULL, 0);
	gm_journal_commit(journal);
}

/** gm_journal_unset() - a transaction of one gm_journal_drop(). */
static inline void gm_journal_unset(struct gm_journal *journal, gm_slot slot)
{
	gm_journal_begin(journal);
	gm_journal_drop(journal, slot);
	gm_journal_commit(journal);
}

#endif
